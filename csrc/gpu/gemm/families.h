// The kernels of each GemmFamily. A family hands to the SIMT kernels what it cannot take.
#pragma once

#include "gpu/queue.h"

namespace gpuops::gpu {

struct GemmKernels {
  bool (*beat_library)(const GemmLaunch& gemm, const Chip& chip);
  void (*multiply)(const GemmLaunch& gemm, const Queue& queue);
  void (*multiply_groups)(const GroupedGemm& job, const Queue& queue);
};

extern const GemmKernels kSimtKernels, kSm90Kernels;

const GemmKernels& kernels_of(const Chip& chip);

}  // namespace gpuops::gpu
