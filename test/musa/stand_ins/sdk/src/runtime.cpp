// MUSA's host API on the emulator, and the record of launches that tests read.
#include <atomic>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>

#include "fiber.h"
#include "grid.h"
#include "memory.h"

namespace emulator {
namespace {

// What the smallest card allows.
constexpr size_t kMaxSharedBytes = 28 << 10, kMaxArgumentBytes = (3 << 10) - 1;
// With few multiprocessors, small tests reach the code for work that fills the chip.
constexpr int kMultiprocessors[kDevices] = {4, 56};
constexpr int kStreams = 32;

// torch_musa/emulator.py reads this layout.
struct LaunchRecord {
  long device, stream, blocks, threads, shared_bytes, argument_bytes;
};

std::mutex lock;
thread_local int current_device;
thread_local musaError_t last_error;
thread_local std::string last_message;
// As on a card, a trap is seen only by later calls, and fails them all.
std::string failure;
std::vector<LaunchRecord> records;
long synchronizations;
std::map<void*, size_t> device_variables;

musaError_t report(musaError_t error, const std::string& message) {
  last_message = message;
  return error;
}

musaError_t report_failure() {
  return failure.empty() ? musaSuccess : report(musaErrorLaunchFailure, failure);
}

std::string find_broken_limit(const Launch& launch, size_t shared_bytes) {
  using std::to_string;
  if (launch.blocks < 1) return "a grid of 0 blocks";
  if (launch.threads < 1 || launch.threads > kMaxThreads) {
    return "a block of " + to_string(launch.threads) + " threads";
  }
  if (shared_bytes > kMaxSharedBytes) return to_string(shared_bytes) + " bytes of shared memory";
  if (launch.argument_bytes > kMaxArgumentBytes) {
    return to_string(launch.argument_bytes) + " bytes of arguments";
  }
  if (launch.stream && launch.stream->device != current_device) return "another device's stream";
  return {};
}

musaError_t run(const Launch& launch) {
  if (!failure.empty()) return report_failure();
  std::vector<KernelVariable> shared;
  size_t shared_bytes = 0;
  for (const KernelVariable* each = launch.variables; each != launch.variables_end; ++each) {
    if (each->kernel != launch.kernel) continue;
    if (each->is_shared) {
      shared.push_back(*each);
      shared_bytes += each->bytes;
    } else {
      device_variables[each->address] = each->bytes;
    }
  }
  if (const std::string broken = find_broken_limit(launch, shared_bytes); !broken.empty()) {
    return report(musaErrorInvalidConfiguration, "the card refuses " + broken);
  }
  records.push_back({current_device, launch.stream ? launch.stream->number : 0, launch.blocks,
                     launch.threads, static_cast<long>(shared_bytes),
                     static_cast<long>(launch.argument_bytes)});
  const Outcome outcome = run_grid(launch, shared);
  // A fault is reported at once, so that the traceback shows the call that caused it.
  if (outcome.kind == Outcome::kFaulted) return report(musaErrorLaunchFailure, outcome.message);
  if (outcome.kind == Outcome::kTrapped) {
    std::fflush(stdout);
    failure = outcome.message;
  }
  return musaSuccess;
}

}  // namespace

void start(const Launch& launch) {
  const std::lock_guard guard(lock);
  last_error = run(launch);
}

musaStream_t stream_of(int device, int number) {
  static MUstream_st streams[kDevices][kStreams];
  const std::lock_guard guard(lock);
  streams[device][number] = {device, number};
  return &streams[device][number];
}

musaError_t device_status() {
  const std::lock_guard guard(lock);
  return report_failure();
}

}  // namespace emulator

using namespace emulator;

musaError_t musaGetLastError() { return std::exchange(last_error, musaSuccess); }

const char* musaGetErrorString(musaError_t error) {
  return error == musaSuccess ? "no error" : last_message.c_str();
}

musaError_t musaGetDeviceCount(int* count) {
  *count = kDevices;
  return musaSuccess;
}

musaError_t musaGetDeviceProperties(musaDeviceProp* properties, int device) {
  if (device < 0 || device >= kDevices) return report(musaErrorInvalidDevice, "no such device");
  *properties = {kMultiprocessors[device], 2, device == 0 ? 2 : 1};
  return musaSuccess;
}

musaError_t musaGetDevice(int* device) {
  *device = current_device;
  return musaSuccess;
}

musaError_t musaSetDevice(int device) {
  if (device < 0 || device >= kDevices) return report(musaErrorInvalidDevice, "no such device");
  current_device = device;
  return musaSuccess;
}

musaError_t musaStreamCreate(musaStream_t* stream) {
  static std::atomic<unsigned> created;
  *stream = stream_of(current_device, 1 + created++ % (kStreams - 1));
  return musaSuccess;
}

musaError_t musaMalloc(void** pointer, size_t bytes) {
  const std::lock_guard guard(lock);
  *pointer = bytes ? allocate(bytes) : nullptr;
  return *pointer || !bytes ? musaSuccess : report(musaErrorMemoryAllocation, "out of memory");
}

musaError_t musaFree(void* pointer) {
  if (!pointer) return musaSuccess;
  const std::lock_guard guard(lock);
  if (std::string message = release(pointer); failure.empty()) failure = std::move(message);
  return musaSuccess;
}

musaError_t musaDeviceSynchronize() {
  const std::lock_guard guard(lock);
  ++synchronizations;
  return report_failure();
}

#pragma GCC visibility push(default)
extern "C" {

void emulator_reset(unsigned seed) {
  const std::lock_guard guard(lock);
  find_stray_write();  // mends the canaries
  failure.clear();
  records.clear();
  for (const auto& [address, bytes] : device_variables) std::memset(address, 0, bytes);
  seed_order(seed);
  seed_placement(seed);
}

const char* emulator_find_failure() {
  const std::lock_guard guard(lock);
  if (failure.empty()) failure = find_stray_write();
  return failure.c_str();
}

void emulator_set_patience(int seconds) { set_patience(seconds); }
long emulator_synchronizations() { return synchronizations; }
long emulator_launch_count() { return records.size(); }
const LaunchRecord* emulator_launches() { return records.data(); }
}
#pragma GCC visibility pop
