// A counting sort. Each thread counts a span of the positions, and then moves it.
#include "plan/index/sort.h"

#include <utility>

#include "cpu/cpu.h"
#include "ops/diagnostics.h"

namespace gpuops::cpu {
namespace {

// Positions that repay waking a thread, beyond one for each of its counters.
constexpr int64_t kPositionsPerThread = 16 << 10;

template <class Index>
void sort_into(const SortJob& job, Index* order, Index* offsets) {
  const Indices indices = job.indices;
  const int64_t keys = indices.bound + 1, stride = job.stride;
  const int64_t spans =
      std::clamp<int64_t>(job.count / (kPositionsPerThread + keys), 1, thread_count());
  const int64_t length = ceil_div(job.count, spans);
  std::vector<Index> next(spans * keys);
  // Calls visit(position, the counter of its key, whether it has a group).
  const auto for_each_position = [&](auto visit) {
    parallel_for(spans, 1, [&](int64_t first_span, int64_t end_span) {
      for (int64_t span = first_span; span < end_span; ++span) {
        Index* const counters = &next[span * keys];
        for (int64_t p = span * length, end = smaller(p + length, job.count); p < end; ++p) {
          const int64_t row = checked_row(indices, p * stride);
          visit(p, counters[row < 0 ? indices.bound : row], row >= 0);
        }
      }
    });
  };

  for_each_position([](int64_t, Index& count, bool) { ++count; });
  Index total = 0;
  for (int64_t key = 0; key < keys; ++key) {
    for (int64_t span = 0; span < spans; ++span) {
      const Index count = std::exchange(next[span * keys + key], total);
      total += count;
    }
    if (key < indices.bound) offsets[key] = total;
  }
  for_each_position([&](int64_t position, Index& place, bool has_group) {
    if (job.tokens) {
      job.tokens[place] = static_cast<int32_t>(position / job.per_token);
      job.inverse_order[position] = has_group ? static_cast<int32_t>(place) : -1;
    }
    order[place++] = job.labels ? job.labels[position] : static_cast<Index>(position);
  });
}

}  // namespace

void run(const SortJob& job) {
  note_kernel("sort_counting");
  if (job.writes_int64) {
    sort_into(job, reinterpret_cast<int64_t*>(job.order), reinterpret_cast<int64_t*>(job.offsets));
  } else {
    sort_into(job, reinterpret_cast<int32_t*>(job.order), reinterpret_cast<int32_t*>(job.offsets));
  }
}

}  // namespace gpuops::cpu
