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

// Leaves the sums over a team, `lanes` neighbours, in its first thread. `lanes` is a power of two
// up to kGroup. Every thread of the block must call it.
template <int Threads, class Acc, int Count>
GPUOPS_DEVICE void sum_in_teams(Acc (&sums)[Count], uint32_t lanes) {
#if defined(__MUSACC__)
  __shared__ Acc terms[Threads];
  for (Acc& sum : sums) {
    terms[threadIdx.x] = sum;
    __syncthreads();
    for (uint32_t lane = 1; threadIdx.x % lanes == 0 && lane < lanes; ++lane)
      sum += terms[threadIdx.x + lane];
    __syncthreads();
  }
#else
  for (uint32_t gap = lanes / 2; gap > 0; gap /= 2) {
#pragma unroll
    for (int i = 0; i < Count; ++i) sums[i] += __shfl_down_sync(~0u, sums[i], gap);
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
