// matmul on Hopper. Building this file is what turns the tuned kernels on.
#include <ATen/Context.h>

#include "core/hopper_timing.h"
#include "gpu/hopper/grouped.h"
#include "gpu/hopper/memo.h"
#include "gpu/hopper/operands.h"
#include "ops/diagnostics.h"

namespace gpuops::gpu::hopper {
namespace {

bool allows_tf32() {
  return at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
         at::Float32Precision::TF32;
}

// A product with few columns is a product with few rows, seen from the other side.
GemmLaunch for_dots(const GemmLaunch& gemm) { return gemm.n < gemm.m ? gemm.transposed() : gemm; }

void multiply_tiles(const GemmLaunch& gemm, const Queue& queue) {
  Preparation preparation(gemm.number, queue);
  const auto a = preparation.operand(gemm, kA), b = preparation.operand(gemm, kB);
  const TensorPlan plan = remembered(
      gemm, b.is_deep, queue.chip, [&] { return plan_tensor_cores(gemm, b.is_deep, queue.chip); });
  const auto scratch = preparation.scratch(gemm, plan.splits);
  note_kernel(shape_name(plan.shape));
  if (plan.cluster > 1) note_kernel("clustered");
  kernels::hopper::multiply_on_tensor_cores(gemm, a, b, plan, scratch, queue.chip, queue.stream);
  if (plan.splits > 1) {
    note_kernel("split_k");
    kernels::hopper::sum_partials(gemm, scratch.partials, plan.splits, queue.stream);
  }
  // The host cannot wait to learn whether the planes were enough, so the device decides.
  if (scratch.out_of_range)
    kernels::multiply_tiled(gemm, queue.chip, scratch.out_of_range, queue.stream);
}

class HopperMatmul final : public TunedMatmul {
  bool takes(const GemmLaunch& gemm, const Chip& chip) const override {
    return chip.is_hopper &&
           (suits_dot_kernel(for_dots(gemm)) ||
            (suits_tensor_cores(gemm) && !is_quickest_on_ordinary_cores(gemm, chip)));
  }

  bool beats_library(const GemmLaunch& gemm, const Chip& chip) const override {
    const bool tf32 = gemm.number == Number::kFloat32 && allows_tf32();
    return chip.is_hopper && remembered(gemm, tf32, chip, [&] {
             return suits_dot_kernel(for_dots(gemm)) || is_quickest_on_ordinary_cores(gemm, chip) ||
                    (suits_tensor_cores(gemm) && beats_cublas(gemm, tf32, chip));
           });
  }

  void multiply(const GemmLaunch& gemm, const Queue& queue) const override {
    const GemmLaunch few_rows = for_dots(gemm);
    if (!suits_dot_kernel(few_rows)) return multiply_tiles(gemm, queue);
    note_kernel("hopper_dots");
    kernels::hopper::multiply_by_dots(few_rows, queue.stream);
  }

  bool takes(const GroupedGemm& job, const Chip& chip) const override {
    return chip.is_hopper && suits_tensor_cores(job);
  }

  void multiply(const GroupedGemm& job, const Queue& queue) const override {
    multiply_groups_on_tensor_cores(job, queue);
  }
};

const HopperMatmul hopper_matmul;
[[maybe_unused]] const bool is_registered = (tuned_matmul = &hopper_matmul) != nullptr;

}  // namespace
}  // namespace gpuops::gpu::hopper
