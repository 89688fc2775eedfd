// Joins the GPU's jobs to the operators.
#include "gpu/gemm/families.h"
#include "gpu/gemm/sm90/head.h"
#include "gpu/quantized.h"
#include "ops/diagnostics.h"
#include "plan/gemm/tensor_cores.h"

namespace gpuops::gpu {
namespace {

class GpuKernels final : public Kernels {
#define GPUOPS_DEFINE(Job) \
  void run(const Job& job, at::Device device) const override { gpu::run(job, Queue(device)); }
  GPUOPS_FOR_EACH_JOB(GPUOPS_DEFINE)
#undef GPUOPS_DEFINE

  Offer offer(const Gemm& gemm, const Fusion& fusion, at::Device device) const override {
    return gpu::offer(gemm, fusion, device);
  }

  Offer offer(const GroupedGemm& job, const Fusion& fusion, at::Device device) const override {
    return gpu::offer(job, fusion, device);
  }

  void run_fused(const Gemm& gemm, const Fusion& fusion, at::Device device) const override {
    gpu::run_fused(gemm, fusion, Queue(device));
  }

  void run_fused(const GroupedGemm& job, const Fusion& fusion, at::Device device) const override {
    gpu::run_fused(job, fusion, Queue(device));
  }

  bool run_fused(const DecodeJob& job, at::Device device) const override {
    return gpu::run_fused(job, Queue(device));
  }

  PackedOffer offer(const Gemm& gemm, const PackedFactor& b, at::Device device) const override {
    return gpu::offer(gemm, b, chip_within_cap(device));
  }

  PackedOffer offer(const GroupedGemm& job, const PackedFactor& b,
                    at::Device device) const override {
    return gpu::offer(job, b, chip_within_cap(device));
  }

  void run_packed(const Gemm& gemm, const PackedFactor& b, const Fusion& fusion,
                  at::Device device) const override {
    gpu::run_packed(gemm, b, fusion, Queue(device));
  }

  void run_packed(const GroupedGemm& job, const PackedFactor& b, const Fusion& fusion,
                  at::Device device) const override {
    gpu::run_packed(job, b, fusion, Queue(device));
  }

  bool takes_head(const Gemm& logits, Multiplier multiplier, at::Device device) const override {
    return suits_head_products(launch_of(logits), multiplier, chip_within_cap(device));
  }

  void run_fused(const HeadProduct& product, at::Device device) const override {
    if constexpr (kernels::kHasSm90) sm90::multiply_head(product, Queue(device));
  }

  bool has_grouped_mm(const GroupedGemm& job, at::Device device) const override {
    return suits_grouped_mm(job, chip_within_cap(device));
  }
};

}  // namespace

Chip chip_within_cap(at::Device device) {
  Chip chip = vendor::describe_chip(device);
  if (feature_cap() < FeatureCap::kSm80) chip = {chip.sm_count};
  if (feature_cap() == FeatureCap::kSm80 && chip.family == GemmFamily::kSm90)
    chip.family = GemmFamily::kSm80, chip.is_measured = false;
  chip.forced = forced_gemm_plan();
  return chip;
}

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
