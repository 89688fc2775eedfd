#include "cpu/reduce/segments.h"

#include <memory>

#include "cpu/cpu.h"
#include "cpu/simd/table.h"
#include "ops/diagnostics.h"

namespace gpuops::cpu {
namespace {

// True only if groups [first, end) are valid and short. Unlike their own checks, this vectorises.
template <class Offset>
bool are_short(const Groups& groups, int64_t first, int64_t end) {
  if (first == 0 || groups.stride != sizeof(Offset)) return false;
  const auto* const ends = reinterpret_cast<const std::make_unsigned_t<Offset>*>(groups.ends.data);
  std::make_unsigned_t<Offset> lengths = 0;
  for (int64_t g = first; g < end; ++g) lengths |= ends[g] - ends[g - 1];
  return lengths < kPieceEntries && groups.allows(end - 1, groups.start(first), groups.start(end));
}

// Also checks the offsets.
std::vector<int64_t> long_groups(const Groups groups) {
  constexpr int64_t kGroupsAtOnce = 128;
  const auto has_none = groups.ends.is_int64 ? are_short<int64_t> : are_short<int32_t>;
  std::vector<int64_t> found;
  for (int64_t first = 0; first < groups.count; first += kGroupsAtOnce) {
    const int64_t last = smaller(first + kGroupsAtOnce, groups.count);
    if (has_none(groups, first, last)) continue;
    for (int64_t g = first, start = groups.start(g), end; g < last; ++g, start = end) {
      end = groups.end(g);
      if (!groups.allows(g, start, end)) raise_bad_offset(groups, g);
      if (end - start > kPieceEntries) found.push_back(g);
    }
  }
  return found;
}

// A narrow row takes as long as a cache line.
int64_t entries_per_thread(const SegmentOperands& job) {
  return kBytesPerThread / larger(job.width * bytes_of(job.dtype), kCacheLine);
}

// A masked load of 64 bytes still pays for a second cache line, which a narrow row never needs.
const SimdTable& table_for(const SegmentOperands& job) {
#ifdef __x86_64__
  const bool is_narrow = job.weights.head_width * bytes_of(job.dtype) <= 32;
  if (is_narrow && !is_half(job.dtype) && &simd() == &kAvx512Table) return kAvx2Table;
#endif
  return simd();
}

}  // namespace

void run(const SegmentJob& job) {
  note_kernel("segment_reduce");
  const Groups& groups = job.entries.groups;
  const std::vector<int64_t> cut = long_groups(groups);
  const int64_t entries = job.entries.in_groups();
  const int64_t partial_bytes = 2 * job.width * bytes_of(accumulator_of(job.dtype));
  const std::unique_ptr<char[]> partials(
      cut.empty() ? nullptr : new char[2 * ceil_div(entries, kPieceEntries) * partial_bytes]);
  parallel_for(groups.count + entries, entries_per_thread(job), [&](int64_t begin, int64_t end) {
    const auto first =
        last_at_most(groups.count, begin, [&](int64_t g) { return groups.start(g) + g; });
    table_for(job).reduce_pieces(job, {first, begin, end, partials.get()});
  });
  if (cut.empty()) return;
  note_kernel("segment_join");
  const int64_t count = cut.size();
  const int64_t grain = entries_per_thread(job) * count * kPieceEntries / entries;
  parallel_for(count, grain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) simd().join_pieces(job, cut[i], partials.get());
  });
}

void run(const EntryJob& job) {
  note_kernel(job.is_dot()                      ? "entry_dots"
              : job.value == EntryValue::kGroup ? "entry_groups"
                                                : "entry_rows");
  const Groups& groups = job.entries.groups;
  long_groups(groups);
  parallel_for(job.entries.count(), entries_per_thread(job), [&](int64_t begin, int64_t end) {
    const auto first =
        last_at_most(groups.count + 1, begin, [&](int64_t g) { return groups.start(g); });
    table_for(job).compute_entries(job, first, begin, end);
  });
}

void run(const SoftmaxJob& job) {
  if (job.summary.entries.groups.count > 0) run(job.summary);
  run(job.shares);
}

}  // namespace gpuops::cpu
