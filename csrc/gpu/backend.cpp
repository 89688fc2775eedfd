// Joins the GPU's jobs to the operators.
#include "gpu/gemm/families.h"
#include "ops/diagnostics.h"
#include "plan/gemm/tensor_cores.h"

namespace gpuops::gpu {
namespace {

Chip chip_within_cap(at::Device device) {
  Chip chip = vendor::describe_chip(device);
  if (feature_cap() < FeatureCap::kSm80) return {chip.sm_count};
  if (feature_cap() == FeatureCap::kSm80 && chip.family == GemmFamily::kSm90)
    chip.family = GemmFamily::kSm80, chip.is_measured = false;
  return chip;
}

class GpuKernels final : public Kernels {
#define GPUOPS_DEFINE(Job) \
  void run(const Job& job, at::Device device) const override { gpu::run(job, Queue(device)); }
  GPUOPS_FOR_EACH_JOB(GPUOPS_DEFINE)
#undef GPUOPS_DEFINE

  // A fused product saves a pass, which outweighs any lead of cuBLAS on a chip that was measured.
  bool run_fused(const Gemm& gemm, const Fusion& fusion, bool only_if_quicker,
                 at::Device device) const override {
    const Queue queue(device);
    return (queue.chip.is_measured || !only_if_quicker) && gpu::run_fused(gemm, fusion, queue);
  }

  bool run_fused(const GroupedGemm& job, const Fusion& fusion, at::Device device) const override {
    return gpu::run_fused(job, fusion, Queue(device));
  }

  bool run_fused(const DecodeJob& job, at::Device device) const override {
    return gpu::run_fused(job, Queue(device));
  }

  bool prefers_aten(const Gemm& gemm, at::Device device) const override {
    bool prefers = vendor::library_is_preferred(gemm.dtypes[kA], device);
    if (!prefers || gemm.batch.size() > kBatchAxes) return prefers;
    const Chip chip = chip_within_cap(device);
    for_each_gemm_launch(gemm, [&](const GemmLaunch& launch) {
      prefers = !kernels_of(chip).beat_library(launch, chip);
    });
    return prefers;
  }

  bool prefers_aten(const GroupedGemm& job, at::Device device) const override {
    const DType dtype = job.gemm.dtypes[kA];
    const Chip chip = chip_within_cap(device);
    // 10.x has tensor-core instructions of its own, which we lack.
    if (chip.generation == 10 && suits_grouped_mm(job, chip)) return true;
    // ATen's other route pads the groups, which pays only where it brings tensor cores.
    return is_half(dtype) && chip.family == GemmFamily::kSimt &&
           vendor::library_is_preferred(dtype, device);
  }

  bool has_grouped_mm(const GroupedGemm& job, at::Device device) const override {
    return suits_grouped_mm(job, chip_within_cap(device));
  }
};

}  // namespace

Queue::Queue(at::Device target)
    : guard_(target),
      device(target),
      stream(vendor::current_stream(target)),
      chip(chip_within_cap(target)) {}

const Backend& backend() {
  static const GpuKernels kernels;
  static const Backend backend{vendor::allocate, &kernels};
  return backend;
}

}  // namespace gpuops::gpu
