// What the threads of a block do together. Every thread must make each call.
#pragma once

#include "kernels/common/group.cuh"

namespace gpuops::kernels {

// The sum of `value` over the threads before this one.
template <int Threads>
GPUOPS_DEVICE uint32_t exclusive_prefix_sum(uint32_t value) {
  __shared__ uint32_t totals[Threads / kGroup];
  uint32_t total = prefix_sum_in_group<Threads>(value);
  __syncthreads();  // an earlier call may still be reading
  if (threadIdx.x % kGroup == kGroup - 1) totals[threadIdx.x / kGroup] = total;
  __syncthreads();
#pragma unroll
  for (uint32_t group = 0; group < Threads / kGroup; ++group)
    total += group < threadIdx.x / kGroup ? totals[group] : 0;
  return total - value;
}

}  // namespace gpuops::kernels
