// Warp operations, and what stands in for them where the size of a warp is unknown.
#pragma once

#include "kernels/common/vendor.h"

namespace gpuops::kernels {

// Threads cooperate in groups of this many, which on CUDA are warps.
constexpr int kGroup = 32;

// Orders a group's accesses to shared memory. Every thread of the block must call it.
GPUOPS_DEVICE void sync_group() {
#if defined(__MUSACC__)
  __syncthreads();
#else
  __syncwarp();
#endif
}

// A mask of the threads in this one's group that pass the same key, which has `bits` bits. Every
// thread of the block must call it.
template <int Threads>
GPUOPS_DEVICE uint32_t match_in_group(uint32_t key, int bits) {
  uint32_t peers = ~0u;
#if defined(__MUSACC__)
  __shared__ uint32_t keys[Threads];
  keys[threadIdx.x] = key;
  __syncthreads();
  for (int i = 0; i < kGroup; ++i)
    peers ^= uint32_t{keys[threadIdx.x / kGroup * kGroup + i] != key} << i;
  __syncthreads();
#else
  // match.any takes a step for each distinct key, and there are more of those than bits.
  for (int bit = 0; bit < bits; ++bit) {
    const bool is_set = key >> bit & 1;
    peers &= __ballot_sync(~0u, is_set) ^ (is_set ? 0 : ~0u);
  }
#endif
  return peers;
}

// The sum over this thread and the earlier ones of its group. Every thread of the block must call
// it.
template <int Threads>
GPUOPS_DEVICE uint32_t prefix_sum_in_group(uint32_t value) {
  const uint32_t place = threadIdx.x % kGroup;
#if defined(__MUSACC__)
  __shared__ uint32_t values[Threads];
  values[threadIdx.x] = value;
  __syncthreads();
  for (uint32_t gap = 1; gap <= place; ++gap) value += values[threadIdx.x - gap];
  __syncthreads();
#else
#pragma unroll
  for (uint32_t gap = 1; gap < kGroup; gap *= 2) {
    const uint32_t earlier = __shfl_up_sync(~0u, value, gap);
    if (place >= gap) value += earlier;
  }
#endif
  return value;
}

// Sums each of Count values over a sub-warp, `lanes` neighbours, and calls take(i, sum) in one of
// its threads. Count and `lanes` are powers of two, up to kGroup. Every thread of the block must
// call it.
template <int Threads, class Acc, int Count, class Take>
GPUOPS_DEVICE void sum_in_subwarps(const Acc (&values)[Count], uint32_t lanes, Take take,
                                   int first = 0) {
#if defined(__MUSACC__)
  __shared__ Acc terms[Threads];
  for (int i = 0; i < Count; ++i) {
    Acc sum = terms[threadIdx.x] = values[i];
    __syncthreads();
    for (uint32_t lane = 1; threadIdx.x % lanes == 0 && lane < lanes; ++lane)
      sum += terms[threadIdx.x + lane];
    if (threadIdx.x % lanes == 0) take(first + i, sum);
    __syncthreads();
  }
#else
  if constexpr (Count == 1) {
    Acc sum = values[0];
    for (uint32_t gap = lanes / 2; gap > 0; gap /= 2) sum += __shfl_down_sync(~0u, sum, gap);
    if ((threadIdx.x & (lanes - 1)) == 0) take(first, sum);
  } else if (lanes == 1) {
#pragma unroll
    for (int i = 0; i < Count; ++i) take(first + i, values[i]);
  } else {
    // Each half of the sub-warp goes on with half of the values, so one exchange serves two.
    const bool is_upper = threadIdx.x & lanes / 2;
    Acc kept[Count / 2];
#pragma unroll
    for (int i = 0; i < Count / 2; ++i) {
      const Acc lower = values[i], upper = values[i + Count / 2];
      kept[i] =
          (is_upper ? upper : lower) + __shfl_xor_sync(~0u, is_upper ? lower : upper, lanes / 2);
    }
    sum_in_subwarps<Threads>(kept, lanes / 2, take, first + is_upper * Count / 2);
  }
#endif
}

GPUOPS_DEVICE int count_ones(uint32_t bits) {
#if defined(__MUSACC__)
  return __builtin_popcount(bits);
#else
  return __popc(bits);
#endif
}

}  // namespace gpuops::kernels
