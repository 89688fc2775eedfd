// Sorts a block's unique keys in shared memory. Every key counts the smaller ones to find its
// place, which takes few barriers.
#pragma once

#include "base/word.h"
#include "kernels/common/vendor.h"

namespace gpuops::kernels {

template <int Threads, int Capacity>
class KeySort {
 public:
  // `keys` is aligned to 16 bytes.
  GPUOPS_DEVICE KeySort(uint32_t* keys, uint32_t count) : keys_(keys), count_(count) {}

  // The whole block must call this, after a barrier. `places` has room for Capacity values.
  GPUOPS_DEVICE void sort(uint16_t* places) const {
    if (threadIdx.x < (0 - count_) % 4) keys_[count_ + threadIdx.x] = ~0u;
    __syncthreads();
    if (Capacity > kMaxRanked && count_ > kMaxRanked) return sort_by_merging(places);
    const bool has_key = threadIdx.x < count_;
    const uint32_t key = has_key ? keys_[threadIdx.x] : 0;
    const uint32_t place = count_smaller(key, 0, has_key ? count_ : 0);
    __syncthreads();
    if (has_key) keys_[place] = key;
    __syncthreads();
  }

 private:
  // Up to here, comparing a key with all others is quicker than merging.
  static constexpr uint32_t kMaxRanked = 256;
  static constexpr uint32_t kFirstRun = 64, kMergedRuns = 4;
  static_assert(kMaxRanked <= Threads);

  GPUOPS_DEVICE uint32_t count_smaller(uint32_t key, uint32_t first, uint32_t end) const {
    uint32_t found = 0;
#pragma unroll 4
    for (uint32_t at = first; at < end; at += 4) {
      const Word16 others = *reinterpret_cast<const Word16*>(keys_ + at);
#pragma unroll
      for (const uint32_t other : others.at) found += other < key;
    }
    return found;
  }

  GPUOPS_DEVICE void sort_by_merging(uint16_t* places) const {
#pragma unroll 1
    for (uint32_t run = kFirstRun / kMergedRuns; run < count_; run *= kMergedRuns) {
#pragma unroll 1
      for (uint32_t i = threadIdx.x; i < count_; i += Threads) {
        const uint32_t first = i & ~(kMergedRuns * run - 1);
        places[i] = first + (run < kFirstRun ? count_smaller(keys_[i], first,
                                                             smaller(first + kFirstRun, count_))
                                             : count_smaller_in_runs(i, run));
      }
      move_keys(places);
    }
  }

  // Among the sorted runs that merge with that of key i, by binary searches that go in step.
  GPUOPS_DEVICE uint32_t count_smaller_in_runs(uint32_t i, uint32_t run) const {
    const uint32_t key = keys_[i], own_start = i & ~(run - 1);
    uint32_t ends[kMergedRuns - 1], found = i - own_start;
#pragma unroll
    for (uint32_t r = 1; r < kMergedRuns; ++r) found -= ends[r - 1] = own_start ^ r * run;
    const auto advance = [&](uint32_t step) {
#pragma unroll
      for (uint32_t& end : ends) {
        if (end + step <= count_ && keys_[end + step - 1] < key) end += step;
      }
    };
#pragma unroll 1
    for (uint32_t step = run / 2; step > 0; step /= 2) advance(step);
    advance(1);
#pragma unroll
    for (const uint32_t end : ends) found += end;
    return found;
  }

  GPUOPS_DEVICE void move_keys(const uint16_t* places) const {
    constexpr int kPerThread = Capacity / Threads;
    uint32_t own[kPerThread];
#pragma unroll
    for (int j = 0; j < kPerThread; ++j)
      own[j] = keys_[smaller(j * Threads + threadIdx.x, count_ - 1)];
    __syncthreads();
#pragma unroll
    for (int j = 0; j < kPerThread; ++j) {
      if (j * Threads + threadIdx.x < count_) keys_[places[j * Threads + threadIdx.x]] = own[j];
    }
    __syncthreads();
  }

  uint32_t* const keys_;
  const uint32_t count_;
};

}  // namespace gpuops::kernels
