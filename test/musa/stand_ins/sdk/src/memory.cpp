// An allocation lies between two pages that fault, and touches one of them, chosen by chance.
// Canary bytes take the rest of its margins.
#include "memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstddef>
#include <cstdlib>
#include <cstring>
#include <map>
#include <random>
#include <vector>

extern "C" __attribute__((weak, visibility("default"))) void __asan_init();

namespace emulator {
namespace {

constexpr size_t kPage = 4096;
// All that the kernels may assume. More would hide a short overrun from the guard page.
constexpr size_t kAlignment = 16;
constexpr size_t kCanaryBytes = 256;
constexpr char kCanary = 0x5a;
// Each takes two of the 65,530 mappings that Linux allows. The rest have only canaries.
constexpr size_t kMaxMappings = 16384;
// Short mappings are reused, because making one costs more than most kernels do.
constexpr size_t kMaxKept = 16 * kPage;
// Tests of offsets past 2^31 touch little of their tensors, and the rest should stay unmapped.
constexpr size_t kMaxPoisoned = 256 << 20;

struct Allocation {
  size_t bytes;
  char* room;
  size_t room_bytes;
  bool is_mapped;
};

// Never destroyed, because tensors are still freed while the process exits.
auto& live = *new std::map<char*, Allocation>;
auto& spare_rooms = *new std::map<size_t, std::vector<char*>>;
size_t mappings;
std::minstd_rand chance;

size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

char* map_room(size_t bytes) {
  if (auto& spare = spare_rooms[bytes]; !spare.empty()) {
    char* const room = spare.back();
    spare.pop_back();
    return room;
  }
  // AddressSanitizer guards what comes from malloc to the byte.
  if (__asan_init || (mappings >= kMaxMappings && bytes <= kMaxKept)) return nullptr;
  void* const start = mmap(nullptr, bytes + 2 * kPage, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (start == MAP_FAILED) return nullptr;
  char* const room = static_cast<char*>(start) + kPage;
  if (mprotect(room, bytes, PROT_READ | PROT_WRITE) != 0) {
    munmap(start, bytes + 2 * kPage);
    return nullptr;
  }
  ++mappings;
  return room;
}

template <class Visit>
void for_each_margin(char* data, const Allocation& allocation, Visit visit) {
  char* const end = data + allocation.bytes;
  visit(std::max(allocation.room, data - kCanaryBytes), data);
  visit(end, std::min(allocation.room + allocation.room_bytes, end + kCanaryBytes));
}

std::string check_margins(char* data, const Allocation& allocation) {
  std::string message;
  for_each_margin(data, allocation, [&](char* begin, char* end) {
    const char* changed = std::find_if(begin, end, [](char byte) { return byte != kCanary; });
    if (changed == end) return;
    message = "illegal write " + describe(changed);
    std::fill(begin, end, kCanary);
  });
  return message;
}

}  // namespace

void* allocate(size_t bytes) {
  Allocation allocation{bytes, nullptr, round_up(bytes, kPage), true};
  char* data = allocation.room = map_room(allocation.room_bytes);
  if (data) {
    if (chance() >> 8 & 1) data += allocation.room_bytes - round_up(bytes, kAlignment);
  } else {
    const size_t margin = __asan_init ? 0 : kCanaryBytes;
    allocation = {bytes, static_cast<char*>(malloc(bytes + 2 * margin)), bytes + 2 * margin, false};
    if (!allocation.room) return nullptr;
    data = allocation.room + margin;
  }
  std::memset(data, kPoison, std::min(bytes, kMaxPoisoned));
  for_each_margin(data, allocation, [](char* begin, char* end) { std::fill(begin, end, kCanary); });
  live.emplace(data, allocation);
  return data;
}

std::string release(void* pointer) {
  const auto found = live.find(static_cast<char*>(pointer));
  const auto [data, allocation] = *found;
  const std::string message = check_margins(data, allocation);
  live.erase(found);
  if (!allocation.is_mapped) {
    free(allocation.room);
  } else if (allocation.room_bytes <= kMaxKept && mappings < kMaxMappings) {
    std::memset(data, kPoison, allocation.bytes);
    spare_rooms[allocation.room_bytes].push_back(allocation.room);
  } else {
    munmap(allocation.room - kPage, allocation.room_bytes + 2 * kPage);
    --mappings;
  }
  return message;
}

std::string find_stray_write() {
  for (const auto& [data, allocation] : live) {
    if (std::string message = check_margins(data, allocation); !message.empty()) return message;
  }
  return {};
}

std::string describe(const void* address) {
  std::string nearest = "far from any allocation";
  ptrdiff_t least = 2 * kPage;
  for (const auto& [data, allocation] : live) {
    const ptrdiff_t offset = static_cast<const char*>(address) - data;
    const ptrdiff_t distance = std::max<ptrdiff_t>(-offset, offset - allocation.bytes);
    if (distance >= least) continue;
    least = distance;
    nearest = "at byte " + std::to_string(offset) + " of an allocation of " +
              std::to_string(allocation.bytes) + " bytes";
  }
  return nearest;
}

void seed_placement(unsigned seed) { chance.seed(seed); }

}  // namespace emulator
