// The sm90 family: which of its kernels takes a product, and what each needs around it.
#include "gpu/gemm/cuda/operands.h"
#include "gpu/gemm/families.h"
#include "gpu/gemm/groups.h"
#include "gpu/gemm/sm90/memo.h"
#include "kernels/gemm/sm90/launch.h"
#include "ops/diagnostics.h"
#include "plan/gemm/sm90_timing.h"
#include "torch_compat/cuda.h"

namespace gpuops::gpu {
namespace sm90 {

Routing routing_of(const GemmLaunch& gemm, const Chip& chip) {
  const Route forced = forced_gemm_plan().route;
  if (forced == Route::kSimt || (forced == Route::kTensorCores && suits_tensor_cores(gemm)))
    return {forced, true};
  const bool tf32 = gemm.dtypes[kA] == DType::kFloat32 && cuda_allows_tf32();
  return remembered(gemm, tf32, chip, [&] { return choose_route(gemm, tf32, chip); });
}

Sm90Plan plan_of(const GemmLaunch& gemm, bool b_is_k_major, const Chip& chip) {
  const ForcedGemmPlan& forced = forced_gemm_plan();
  if (forced.route == Route::kTensorCores && size_t(forced.tile) < kTileShapeCount &&
      shape_takes(forced.tile, gemm, b_is_k_major)) {
    return make_sm90_plan(gemm, forced.tile, forced.cluster > 1 ? 2 : 1, forced.splits, chip);
  }
  return remembered(gemm, b_is_k_major, chip, [&] { return plan_sm90(gemm, b_is_k_major, chip); });
}

void multiply_tiles(const GemmLaunch& gemm, const Queue& queue) {
  Preparation preparation(gemm.dtypes[kA], queue);
  const auto a = preparation.operand(gemm, kA), b = preparation.operand(gemm, kB);
  const Sm90Plan plan = plan_of(gemm, b.is_k_major, queue.chip);
  const kernels::sm90::Scratch scratch{preparation.partials(gemm, plan.splits),
                                       preparation.needs_repair()};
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

bool beat_library(const GemmLaunch& gemm, const Chip& chip) {
  return is_worth_keeping(routing_of(gemm, chip), chip);
}

void multiply(const GemmLaunch& gemm, const Queue& queue) {
  const Route route = routing_of(gemm, queue.chip).route;
  if (route == Route::kTensorCores) return multiply_tiles(gemm, queue);
  if (route == Route::kSimt) return kSimtKernels.multiply(gemm, queue);
  note_kernel("sm90_gemv");
  kernels::sm90::multiply_gemv(for_gemv(gemm), queue.chip, queue.stream);
}

// A product that is best with K split, or as GEMV, is small enough for a second pass to cost
// little.
bool multiply_fused(const GemmLaunch& gemm, const Fusion& fusion, const Queue& queue) {
  const Chip& chip = queue.chip;
  if (!suits_fusion(gemm, fusion) || !has_aligned_rows(gemm, kA, gemm.matrix[kA]) ||
      routing_of(gemm, chip).route != Route::kTensorCores ||
      plan_of(gemm, gemm.matrix[kB].row_stride == 1, chip).splits > 1) {
    return false;
  }
  const ForcedGemmPlan& forced = forced_gemm_plan();
  const Sm90Plan plan =
      forced.route == Route::kTensorCores && has_fused_shape(forced.tile, fusion, false)
          ? make_sm90_plan(gemm, forced.tile, forced.cluster > 1 ? 2 : 1, 1, chip)
          : plan_fused(gemm, fusion, chip);
  Preparation preparation(gemm.dtypes[kA], queue);
  const auto a = preparation.operand(gemm, kA), b = preparation.operand(gemm, kB);
  note_kernel("sm90_activation");
  note_kernel(shape_name(plan.shape));
  kernels::sm90::multiply_fused(gemm, fusion, a, b, plan, chip, queue.stream);
  return true;
}

void launch_groups(const GroupedGemm& job, const Fusion& fusion, int shape, const Queue& queue) {
  const GroupSchedule schedule(job, kTileShapes[shape], queue, fusion);
  Preparation preparation(job.gemm.dtypes[kA], queue);
  GroupedGemm prepared = job;
  preparation.gather_if_quicker(prepared);
  const kernels::sm90::GroupedLaunch launch{
      prepared,
      fusion,
      preparation.rows(prepared, kA),
      job.groups_along_k ? preparation.rows(prepared, kB) : preparation.operand(job.gemm, kB),
      shape,
      schedule.table(),
      preparation.needs_repair(),
      queue.chip,
      queue.stream};

  note_kernel(shape_name(shape));
  if (!fusion.activation.is_none()) {
    note_kernel(fusion.is_backward() ? "sm90_activation_gradient" : "sm90_activation");
    return kernels::sm90::multiply_group_rows_fused(launch);
  }
  note_kernel(job.groups_along_k ? "sm90_grouped_outer" : "sm90_grouped_rows");
  (job.groups_along_k ? kernels::sm90::sum_group_outer_products
                      : kernels::sm90::multiply_group_rows)(launch);
  if (launch.needs_repair)
    kernels::repair_groups(job, schedule.table(), launch.needs_repair, queue.chip, queue.stream);
  schedule.finish();
}

void multiply_groups(const GroupedGemm& job, const Queue& queue) {
  if (!suits_tensor_cores(job) || !repays_bf16x3_split(job))
    return kSimtKernels.multiply_groups(job, queue);
  launch_groups(job, {}, choose_grouped_shape(job, queue.chip), queue);
}

bool multiply_groups_fused(const GroupedGemm& job, const Fusion& fusion, const Queue& queue) {
  const ForcedGemmPlan& forced = forced_gemm_plan();
  if (forced.route == Route::kSimt || !suits_fusion(job.gemm, fusion) || !suits_tensor_cores(job))
    return false;
  const bool is_forced =
      forced.route == Route::kTensorCores && has_fused_shape(forced.tile, fusion, true);
  launch_groups(job, fusion, is_forced ? forced.tile : choose_fused_shape(job, fusion, queue.chip),
                queue);
  return true;
}

}  // namespace sm90

const GemmKernels kSm90Kernels{sm90::beat_library, sm90::multiply, sm90::multiply_groups,
                               sm90::multiply_fused, sm90::multiply_groups_fused};

}  // namespace gpuops::gpu
