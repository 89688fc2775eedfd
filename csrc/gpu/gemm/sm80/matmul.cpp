// The sm80 family: half types on mma.sync, and what its kernel needs around it.
#include "gpu/gemm/cuda/operands.h"
#include "gpu/gemm/families.h"
#include "gpu/gemm/groups.h"
#include "kernels/gemm/sm80/launch.h"
#include "ops/diagnostics.h"

namespace gpuops::gpu {
namespace sm80 {

template <class Job>
bool takes(const Job& job, const GemmLaunch& gemm) {
  return suits_sm80(gemm) && forced_gemm_plan().route != Route::kSimt && suits_tensor_cores(job);
}

bool is_forced() {
  const ForcedGemmPlan& forced = forced_gemm_plan();
  return forced.route == Route::kTensorCores && size_t(forced.tile) < std::size(kSm80Tiles);
}

Sm80Plan plan_of(const GemmLaunch& gemm, const Chip& chip) {
  const ForcedGemmPlan& forced = forced_gemm_plan();
  return is_forced() ? make_sm80_plan(gemm, forced.tile, forced.splits) : plan_sm80(gemm, chip);
}

void launch(const kernels::sm80::Product& product, const Queue& queue) {
  note_kernel(sm80_tile_name(product.plan.tile));
  if (!product.fusion.activation.is_none())
    note_kernel(product.fusion.is_backward() ? "sm80_activation_gradient" : "sm80_activation");
  kernels::sm80::multiply(product, queue.chip, queue.stream);
}

// Nobody has measured these cards.
bool beat_library(const GemmLaunch&, const Chip&) { return false; }

bool multiply_fused(const GemmLaunch& gemm, const Fusion& fusion, const Queue& queue) {
  if (!takes(gemm, gemm)) return false;
  const Sm80Plan plan = plan_of(gemm, queue.chip);
  const bool is_plain = fusion.activation.is_none() && !fusion.preactivation;
  if (!is_plain && (plan.splits > 1 || !suits_fusion(gemm, fusion))) return false;
  Preparation preparation(gemm.dtypes[kA], queue);
  char* const partials = preparation.partials(gemm, plan.splits);
  launch({{gemm},
          preparation.operand(gemm, kA),
          preparation.operand(gemm, kB),
          fusion,
          plan,
          {},
          partials},
         queue);
  if (partials) {
    note_kernel("split_k");
    kernels::sum_partials(gemm, partials, plan.splits, queue.stream);
  }
  return true;
}

void multiply(const GemmLaunch& gemm, const Queue& queue) {
  if (!multiply_fused(gemm, {}, queue)) kSimtKernels.multiply(gemm, queue);
}

bool multiply_groups_fused(const GroupedGemm& job, const Fusion& fusion, const Queue& queue) {
  if (!takes(job, job.gemm) || (!fusion.activation.is_none() && !suits_fusion(job.gemm, fusion)))
    return false;
  int tile = is_forced() ? forced_gemm_plan().tile : choose_sm80_tile(job, queue.chip);
  if (fusion.is_backward() && !has_backward_epilogue(tile)) tile = kSm80Square;
  const GroupSchedule schedule(job, kSm80Tiles[tile].shape, queue, fusion);
  Preparation preparation(job.gemm.dtypes[kA], queue);
  GroupedGemm prepared = job;
  preparation.gather_if_quicker(prepared);
  note_kernel(job.groups_along_k ? "sm80_grouped_outer" : "sm80_grouped_rows");
  launch({prepared,
          preparation.rows(prepared, kA),
          job.groups_along_k ? preparation.rows(prepared, kB) : preparation.operand(job.gemm, kB),
          fusion,
          {tile, 1},
          schedule.table()},
         queue);
  schedule.finish();
  return true;
}

void multiply_groups(const GroupedGemm& job, const Queue& queue) {
  if (!multiply_groups_fused(job, {}, queue)) kSimtKernels.multiply_groups(job, queue);
}

}  // namespace sm80

const GemmKernels kSm80Kernels{sm80::beat_library, sm80::multiply, sm80::multiply_groups,
                               sm80::multiply_fused, sm80::multiply_groups_fused};

}  // namespace gpuops::gpu
