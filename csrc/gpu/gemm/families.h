// The kernels of each GemmFamily. A family hands to the SIMT kernels what it cannot take.
#pragma once

#include "gpu/queue.h"

namespace gpuops::gpu {

// A fusion that has an activation is one that the family has offered to fuse.
struct GemmKernels {
  Offer (*offer)(const GemmLaunch& gemm, const Fusion& fusion, const Chip& chip);
  bool (*fuses_groups)(const GroupedGemm& job, const Fusion& fusion, const Chip& chip);
  void (*multiply)(const GemmLaunch& gemm, const Fusion& fusion, const Queue& queue);
  void (*multiply_groups)(const GroupedGemm& job, const Fusion& fusion, const Queue& queue);
};

extern const GemmKernels kSimtKernels, kSm80Kernels, kSm90Kernels;

Offer offer(const Gemm& gemm, const Fusion& fusion, at::Device device);
Offer offer(const GroupedGemm& job, const Fusion& fusion, at::Device device);

void run_fused(const Gemm& gemm, const Fusion& fusion, const Queue& queue);
void run_fused(const GroupedGemm& job, const Fusion& fusion, const Queue& queue);
bool run_fused(const DecodeJob& job, const Queue& queue);

}  // namespace gpuops::gpu
