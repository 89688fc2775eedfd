// Starts a kernel that calls wait_for_earlier_kernel() before it touches global memory. Its launch
// and its set-up then overlap the end of the kernel ahead of it.
#pragma once

#include "kernels/hopper/ptx.cuh"

namespace gpuops::kernels::hopper {

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int cluster = 1;
};

template <class... Parameters, class... Arguments>
void launch_dependent(void (*kernel)(Parameters...), const Grid& grid, void* stream,
                      const Arguments&... arguments) {
  cudaLaunchAttribute attributes[2] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                       {cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  const cudaLaunchConfig_t config{
      dim3(checked_blocks(grid.blocks)), dim3(grid.threads), static_cast<size_t>(grid.shared_bytes),
      static_cast<cudaStream_t>(stream), attributes,         grid.cluster > 1 ? 2u : 1u};
  check_status(cudaLaunchKernelEx(&config, kernel, arguments...));
}

}  // namespace gpuops::kernels::hopper
