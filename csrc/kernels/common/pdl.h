// Programmatic dependent launch (PDL): a kernel's launch and set-up run beside the end of the
// kernel ahead of it, which saves about a microsecond. Only CUDA has this, from sm_90 on. Elsewhere
// these are a plain launch and nothing.
#pragma once

#include <atomic>

#include "kernels/common/vendor.h"

namespace gpuops::kernels {

// A kernel that launch_pdl() starts must call this before it touches global memory.
GPUOPS_DEVICE void pdl_wait() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900 && !defined(__MUSACC__)
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

#if defined(__MUSACC__)

template <class... Arguments>
void launch_pdl(const Arguments&... arguments) {
  launch(arguments...);
}

#else

// Runs ask() once for each device and each place that calls this, and remembers the answer.
template <class Ask>
bool once_per_device(Ask ask) {
  enum Answer : char { kUnknown, kNo, kYes };
  static std::atomic<Answer> answers[128];
  int device = 0;
  check_status(cudaGetDevice(&device));
  if (answers[device].load() == kUnknown) answers[device] = ask() ? kYes : kNo;
  return answers[device].load() == kYes;
}

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int cluster = 1;
};

// Lifts the limit of 48 KiB on a kernel's dynamic shared memory.
template <auto Kernel>
void allow_all_shared_memory() {
  once_per_device([] {
    int device = 0, bytes = 0;
    cudaFuncAttributes attributes;
    check_status(cudaGetDevice(&device));
    check_status(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
    check_status(cudaFuncGetAttributes(&attributes, Kernel));
    check_status(cudaFuncSetAttribute(Kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                      bytes - static_cast<int>(attributes.sharedSizeBytes)));
    return true;
  });
}

template <class... Parameters, class... Arguments>
void launch_pdl(void (*kernel)(Parameters...), const Grid& grid, void* stream,
                const Arguments&... arguments) {
  // A new chip may be running code that was built for an older one, in which pdl_wait() is empty.
  // Kernels with the same parameters are built alike, so any one of them tells.
  const bool uses_pdl = once_per_device([kernel] {
    cudaFuncAttributes attributes;
    check_status(cudaFuncGetAttributes(&attributes, kernel));
    return attributes.ptxVersion >= 90;
  });
  cudaLaunchAttribute attributes[2] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                       {cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  const cudaLaunchConfig_t config{dim3(checked_blocks(grid.blocks)),
                                  dim3(grid.threads),
                                  static_cast<size_t>(grid.shared_bytes),
                                  static_cast<cudaStream_t>(stream),
                                  attributes,
                                  grid.cluster > 1 ? 2u : unsigned{uses_pdl}};
  check_status(cudaLaunchKernelEx(&config, kernel, arguments...));
}

template <class... Parameters, class... Arguments>
void launch_pdl(void (*kernel)(Parameters...), int64_t blocks, int threads, void* stream,
                const Arguments&... arguments) {
  launch_pdl(kernel, Grid{blocks, threads}, stream, arguments...);
}

#endif

}  // namespace gpuops::kernels
