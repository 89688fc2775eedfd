// One block's part of a gather along lines that share their indices. Each thread keeps its indices
// in registers, and picks from line after line in shared memory.
#pragma once

#include "kernels/common/indices.cuh"
#include "kernels/common/shares.cuh"
#include "plan/index/gather_launch.h"

namespace gpuops::kernels {
namespace {

template <class Word, int Threads>
class LinePicker {
 public:
  uint32_t first_line, end_line;

  GPUOPS_DEVICE explicit LinePicker(const GatherLaunch& job) : job_(job) {
    const uint32_t per_block = job.staging.lines_per_block, lines = job.axes[1].size.divisor;
    const uint32_t stretches = ceil_div(job.axes[0].size.divisor, job.staging.stretch);
    const uint32_t bands = ceil_div(lines, per_block);
    const uint32_t start = blockIdx.x % stretches * job.staging.stretch;
    first_ = start + threadIdx.x;
    end_ = smaller(start + job.staging.stretch, job.axes[0].size.divisor);
    first_line = blockIdx.x / stretches % bands * per_block;
    end_line = smaller(first_line + per_block, lines);
    uint32_t outer[1] = {blockIdx.x / stretches / bands};
    add_offsets(origin_, outer, job.axes + 2, job.rank - 2);
  }

  GPUOPS_DEVICE uint32_t line_bytes() const { return job_.indices.bound * sizeof(Word); }

  GPUOPS_DEVICE const char* source(uint32_t line) const {
    return job_.source + origin_[0][kGatherSource] + line * job_.axes[1].stride[kGatherSource];
  }

  // They load in halves, to spare registers.
  GPUOPS_DEVICE void read_indices() {
    constexpr int kHalf = kStagedIndicesPerThread / 2;
    const uint32_t base = origin_[0][kGatherIndex], step = job_.axes[0].stride[kGatherIndex];
    RowFinder finder(job_.indices);
#pragma unroll
    for (int half = 0; half < kStagedIndicesPerThread; half += kHalf) {
      const uint32_t start = first_ + half * Threads, count = end_;
      const auto has = [start, count](int i) { return start + i * Threads < count; };
      int64_t index[kHalf];
      load_indices(index, job_.indices, has,
                   [start, base, step](int i) { return base + (start + i * Threads) * step; });
#pragma unroll
      for (int i = 0; i < kHalf; ++i) {
        places_[half + i] =
            has(i) ? static_cast<int32_t>(finder.row_of(index[i])) * int{sizeof(Word)} : -1;
      }
    }
    finder.finish();
  }

  GPUOPS_DEVICE void pick(uint32_t line, const char* staged) const {
    Word* const result = reinterpret_cast<Word*>(job_.result + origin_[0][kGatherResult] +
                                                 line * job_.axes[1].stride[kGatherResult]) +
                         first_;
#pragma unroll
    for (int i = 0; i < kStagedIndicesPerThread; ++i) {
      if (first_ + i * Threads >= end_) break;
      result[i * Threads] =
          places_[i] < 0 ? 0 : *reinterpret_cast<const Word*>(staged + places_[i]);
    }
  }

 private:
  const GatherLaunch& job_;
  uint32_t first_, end_;  // of the indices
  uint32_t origin_[1][3] = {};
  int32_t places_[kStagedIndicesPerThread];  // byte offsets in a line, or negative for zeros
};

}  // namespace
}  // namespace gpuops::kernels
