// The kernels of each GemmFamily. A family hands to the SIMT kernels what it cannot take.
#pragma once

#include "gpu/queue.h"

namespace gpuops::gpu {

struct GemmKernels {
  bool (*beat_library)(const GemmLaunch& gemm, const Chip& chip);
  void (*multiply)(const GemmLaunch& gemm, const Queue& queue);
  void (*multiply_groups)(const GroupedGemm& job, const Queue& queue);
  // Null if the family fuses nothing. They return false, having queued nothing, if they cannot.
  bool (*multiply_fused)(const GemmLaunch& gemm, const Fusion& fusion, const Queue& queue);
  bool (*multiply_groups_fused)(const GroupedGemm& job, const Fusion& fusion, const Queue& queue);
};

extern const GemmKernels kSimtKernels, kSm80Kernels, kSm90Kernels;

const GemmKernels& kernels_of(const Chip& chip);

bool run_fused(const Gemm& gemm, const Fusion& fusion, const Queue& queue);
bool run_fused(const GroupedGemm& job, const Fusion& fusion, const Queue& queue);
bool run_fused(const DecodeJob& job, const Queue& queue);

}  // namespace gpuops::gpu
