// matmul on Hopper. Building this file is what turns the tuned kernels on.
#include <ATen/Context.h>

#include "gpu/gemm/sm90/grouped.h"
#include "gpu/gemm/sm90/memo.h"
#include "gpu/gemm/sm90/operands.h"
#include "ops/diagnostics.h"
#include "plan/gemm/sm90_timing.h"

namespace gpuops::gpu::sm90 {
namespace {

bool allows_tf32() {
  return at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
         at::Float32Precision::TF32;
}

Routing routing_of(const GemmLaunch& gemm, const Chip& chip) {
  if (!chip.is_hopper) return {Route::kSimt, false};
  const bool tf32 = gemm.dtype == DType::kFloat32 && allows_tf32();
  return remembered(gemm, tf32, chip, [&] { return choose_route(gemm, tf32, chip); });
}

void multiply_tiles(const GemmLaunch& gemm, const Queue& queue) {
  Preparation preparation(gemm.dtype, queue);
  const auto a = preparation.operand(gemm, kA), b = preparation.operand(gemm, kB);
  const Sm90Plan plan = remembered(gemm, b.is_k_major, queue.chip,
                                   [&] { return plan_sm90(gemm, b.is_k_major, queue.chip); });
  const auto scratch = preparation.scratch(gemm, plan.splits);
  note_kernel(shape_name(plan.shape));
  if (plan.cluster > 1) note_kernel("clustered");
  kernels::sm90::multiply_on_tensor_cores(gemm, a, b, plan, scratch, queue.chip, queue.stream);
  if (plan.splits > 1) {
    note_kernel("split_k");
    kernels::sum_partials(gemm, scratch.partials, plan.splits, queue.stream);
  }
  // The host cannot wait to learn whether the parts were enough, so the device decides.
  if (scratch.needs_repair) {
    kernels::repair_product(gemm, scratch.needs_repair, queue.chip, queue.stream);
  }
}

class HopperMatmul final : public TunedMatmul {
  bool beats_library(const GemmLaunch& gemm, const Chip& chip) const override {
    return routing_of(gemm, chip).beats_cublas;
  }

  bool multiply(const GemmLaunch& gemm, const Queue& queue) const override {
    const Route route = routing_of(gemm, queue.chip).route;
    if (route == Route::kTensorCores) multiply_tiles(gemm, queue);
    if (route == Route::kGemv) {
      note_kernel("sm90_gemv");
      kernels::sm90::multiply_gemv(for_gemv(gemm), queue.stream);
    }
    return route != Route::kSimt;
  }

  bool multiply(const GroupedGemm& job, const Queue& queue) const override {
    if (!queue.chip.is_hopper || !suits_sm90(job)) return false;
    multiply_groups_on_tensor_cores(job, queue);
    return true;
  }
};

const HopperMatmul sm90_matmul;
[[maybe_unused]] const bool is_registered = (tuned_matmul = &hopper_matmul) != nullptr;

}  // namespace
}  // namespace gpuops::gpu::sm90
