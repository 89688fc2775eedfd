#include "plan/index/gather.h"

#include "cpu/copy/run_mover.h"
#include "cpu/cpu.h"
#include "ops/diagnostics.h"

namespace gpuops::cpu {
namespace {

// A core keeps about this many cache misses in flight.
constexpr int64_t kLinesAhead = 32;
// In a longer row the hardware's own prefetcher takes over, and does best if left to it.
constexpr int64_t kMaxPrefetchedRow = 16 * kCacheLine;
// Rows picked from less than this are in cache after the first few.
constexpr int64_t kCachedSourceBytes = 256 << 10;
// Offsets for this many indices fit L1 beside the data.
constexpr int64_t kIndicesPerPass = 2048;

// A line of runs, each picked by an index of its own.
template <class Mover>
void pick_runs(const GatherJob& job, const Offsets<3>& at, int64_t count, Mover move) {
  const Indices indices = job.indices;
  const auto [source_step, index_step, result_step] = innermost_stride(job.axes);
  const int64_t row_stride = job.row_stride, run = job.run;
  const int64_t prefetched = run <= kMaxPrefetchedRow ? run : 1;
  const bool misses = indices.bound * row_stride > kCachedSourceBytes;
  const int64_t ahead =
      misses ? ceil_div(kLinesAhead * kCacheLine, round_up(run, kCacheLine)) : count;
  const char* source = job.source + at[kGatherSource];
  char* result = job.result + at[kGatherResult];
  for (int64_t i = 0, index = at[kGatherIndex]; i < count; ++i, index += index_step) {
    if (i + ahead < count) {
      const int64_t row = indices.row_of(indices.load(index + ahead * index_step));
      const char* coming = source + (i + ahead) * source_step + row * row_stride;
      prefetch(coming, prefetched);
      __builtin_prefetch(coming + prefetched - 1);
    }
    const int64_t row = checked_row(indices, index);
    if (row >= 0) {
      move(result + i * result_step, source + i * source_step + row * row_stride);
    } else {
      std::memset(result + i * result_step, 0, run);
    }
  }
}

// Whether many short lines share their indices, as along the last axis.
bool lines_share_indices(const GatherJob& job) {
  return job.axes.size() > 1 && job.run <= kWidestWord && job.axes[0].stride[kGatherSource] == 0 &&
         job.axes[1].stride[kGatherIndex] == 0;
}

// Turns a stretch of indices into offsets once, for all of `lines` lines along axis 1.
template <class Mover>
void pick_columns(const GatherJob& job, const Offsets<3>& at, int64_t lines, Mover move) {
  const Axis<3> along = job.axes[0], across = job.axes[1];
  const int64_t source_bytes = job.indices.bound * job.row_stride;
  const int64_t result_step = along.stride[kGatherResult];
  int64_t offsets[kIndicesPerPass];
  for (int64_t first = 0; first < along.size; first += kIndicesPerPass) {
    const int64_t count = std::min(kIndicesPerPass, along.size - first);
    bool all_named = true;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t row =
          checked_row(job.indices, at[kGatherIndex] + (first + i) * along.stride[kGatherIndex]);
      offsets[i] = row < 0 ? -1 : row * job.row_stride;
      all_named &= row >= 0;
    }
    // Random reads defeat the hardware's prefetcher, so the next line is fetched along the way.
    constexpr int64_t kPicksPerStep = 8;
    const bool reads_most = source_bytes <= count * kCacheLine / 2;
    const int64_t step_bytes =
        reads_most ? round_up(ceil_div(source_bytes * kPicksPerStep, count), kCacheLine) : 0;
    for (int64_t line = 0; line < lines; ++line) {
      const char* source = job.source + at[kGatherSource] + line * across.stride[kGatherSource];
      char* result = job.result + at[kGatherResult] + line * across.stride[kGatherResult] +
                     first * result_step;
      const char* next = source + across.stride[kGatherSource];
      int64_t i = 0;
      for (int64_t fetched = 0; all_named && i + kPicksPerStep <= count; fetched += step_bytes) {
        if (fetched < source_bytes) prefetch(next + fetched, step_bytes);
        for (int p = 0; p < kPicksPerStep; ++p, ++i)
          move(result + i * result_step, source + offsets[i]);
      }
      for (; i < count; ++i) {
        if (offsets[i] >= 0) {
          move(result + i * result_step, source + offsets[i]);
        } else {
          std::memset(result + i * result_step, 0, job.run);
        }
      }
    }
  }
}

void gather_columns(const GatherJob& job) {
  note_kernel("gather_columns");
  const Axes<3> lines(job.axes.begin() + 1, job.axes.end());
  const int64_t grain = kBytesPerThread / (job.axes[0].size * job.run);
  parallel_for(count_points(lines), grain, [&](int64_t begin, int64_t end) {
    with_run_mover(job.run, [&](auto move) {
      for_each_line(lines, begin, end, [&](const Offsets<3>& at, int64_t count) {
        pick_columns(job, at, count, move);
      });
    });
  });
}

void gather_runs(const GatherJob& job) {
  note_kernel("gather_runs");
  const int64_t grain = kBytesPerThread / std::max(job.run, kCacheLine / 4);
  parallel_for(count_points(job.axes), grain, [&](int64_t begin, int64_t end) {
    with_run_mover(job.run, [&](auto move) {
      for_each_line(job.axes, begin, end,
                    [&](const Offsets<3>& at, int64_t count) { pick_runs(job, at, count, move); });
    });
  });
}

}  // namespace

void run(const GatherJob& job) {
  lines_share_indices(job) ? gather_columns(job) : gather_runs(job);
}

void run(const IndexCheck& job) {
  const int64_t step = innermost_stride(job.axes)[0];
  for_each_line(job.axes, 0, count_points(job.axes), [&](const Offsets<1>& at, int64_t count) {
    for (int64_t i = 0; i < count; ++i) checked_row(job.indices, at[0] + i * step);
  });
}

}  // namespace gpuops::cpu
