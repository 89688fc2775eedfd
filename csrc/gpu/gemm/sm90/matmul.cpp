// The sm90 family: what each of its kernels needs around it.
#include "gpu/gemm/cuda/operands.h"
#include "gpu/gemm/families.h"
#include "gpu/gemm/groups.h"
#include "gpu/gemm/sm90/head.h"
#include "gpu/gemm/sm90/memo.h"
#include "kernels/gemm/sm90/launch.h"
#include "ops/diagnostics.h"
#include "torch_compat/cuda.h"

namespace gpuops::gpu {
namespace sm90 {

Sm90Choice choice_of(const GemmLaunch& gemm, const Fusion& fusion, const Chip& chip) {
  const bool tf32 = gemm.dtypes[kA] == DType::kFloat32 && cuda_allows_tf32();
  return remembered_choice(gemm, fusion, tf32, chip);
}

// What the slabs of one product have in common.
struct Shared {
  uint32_t* needs_repair;
  std::optional<Operand> operands[2];
};

kernels::sm90::DenseLaunch prepare(const GemmLaunch& gemm, const Fusion& fusion,
                                   const Sm90Plan& plan, const Shared& shared,
                                   Preparation& preparation, const Queue& queue) {
  const auto operand = [&](GemmOperand which) {
    return shared.operands[which] ? *shared.operands[which] : preparation.operand(gemm, which);
  };
  return {gemm,
          fusion,
          operand(kA),
          operand(kB),
          plan,
          preparation.partials(gemm, plan.stored_splits()),
          shared.needs_repair,
          queue.chip,
          queue.stream};
}

void multiply_tiles(const GemmLaunch& gemm, const Fusion& fusion, const Sm90Plan& plan,
                    const Shared& shared, const Queue& queue) {
  Preparation preparation(gemm.dtypes[kA], queue);
  const auto launch = prepare(gemm, fusion, plan, shared, preparation, queue);
  note_kernel(kSm90Tiles[plan.tile].name);
  if (plan.sharers() > 1) note_kernel("clustered");
  if (!fusion.activation.is_none()) note_kernel("sm90_activation");
  if (plan.is_swapped) {
    note_kernel(plan.splits > 1 ? "swapped_split_k" : "swapped");
    return kernels::sm90::multiply_swapped(launch);
  }
  (fusion.activation.is_none() ? kernels::sm90::multiply_plain
                               : kernels::sm90::multiply_fused)(launch);
  if (plan.splits > 1) {
    note_kernel("split_k");
    kernels::sum_partials(gemm, launch.partials, plan.splits, queue.stream);
  }
}

void multiply_on_tensor_cores(const GemmLaunch& gemm, const Fusion& fusion, const Sm90Plan& plan,
                              const Queue& queue) {
  Preparation preparation(gemm.dtypes[kA], queue);
  Shared shared{preparation.repair_flag()};
  if (const std::optional<Slabs> slabs = plan_slabs(gemm, queue.chip)) {
    const std::optional<GemmOperand> whole = slabs->shared();
    if (whole) shared.operands[*whole] = preparation.operand(gemm, *whole);
    char* const spare = whole ? nullptr : preparation.allocate(gemm.m * gemm.n * sizeof(float));
    for (int64_t first = 0; first < gemm.*slabs->side; first += slabs->length) {
      const GemmLaunch slab = slabs->at(gemm, first, spare);
      multiply_tiles(slab, {}, *plan_sm90(slab, {}, queue.chip), shared, queue);
    }
  } else {
    multiply_tiles(gemm, fusion, plan, shared, queue);
  }
  // The host cannot wait to learn whether the parts were enough, so the device decides.
  if (shared.needs_repair)
    kernels::repair_product(gemm, shared.needs_repair, queue.chip, queue.stream);
}

void multiply_head(const HeadProduct& product, const Queue& queue) {
  const GemmLaunch& gemm = product.gemm;
  const Sm90Plan plan = plan_head_product(product, queue.chip);
  const Fusion none{};
  Preparation preparation(gemm.dtypes[kA], queue);
  const auto launch = prepare(gemm, none, plan, {}, preparation, queue);
  note_kernel("sm90_head");
  kernels::sm90::multiply_head(launch, product);
  if (plan.splits > 1) kernels::sum_partials(gemm, launch.partials, plan.splits, queue.stream);
}

Offer offer(const GemmLaunch& gemm, const Fusion& fusion, const Chip& chip) {
  return choice_of(gemm, fusion, chip).offer;
}

void multiply(const GemmLaunch& gemm, const Fusion& fusion, const Queue& queue) {
  const Sm90Choice choice = choice_of(gemm, fusion, queue.chip);
  if (choice.kernel == GemmKernel::kTensorCores)
    return multiply_on_tensor_cores(gemm, fusion, choice.plan, queue);
  if (choice.kernel == GemmKernel::kSimt) return kSimtKernels.multiply(gemm, fusion, queue);
  note_kernel("sm90_gemv");
  kernels::sm90::multiply_gemv(for_gemv(gemm), queue.chip, queue.stream);
}

bool takes(const GroupedGemm& job, const Chip& chip) {
  const GemmKernel forced = chip.forced.kernel;
  return suits_tensor_cores(job) &&
         (forced == GemmKernel::kPlanned ? repays_bf16x3_split(job)
                                         : forced == GemmKernel::kTensorCores);
}

bool fuses_groups(const GroupedGemm& job, const Fusion& fusion, const Chip& chip) {
  return takes(job, chip) && suits_fusion(job.gemm, fusion);
}

void multiply_groups(const GroupedGemm& job, const Fusion& fusion, const Queue& queue) {
  if (!takes(job, queue.chip)) return kSimtKernels.multiply_groups(job, fusion, queue);
  const int tile = plan_sm90(job, fusion, queue.chip);
  const GroupSchedule schedule(job, kSm90Tiles[tile].shape, queue, fusion);
  Preparation preparation(job.gemm.dtypes[kA], queue);
  uint32_t* const needs_repair = preparation.repair_flag();
  GroupedGemm prepared = job;
  preparation.gather_if_quicker(prepared);
  const kernels::sm90::GroupedLaunch launch{
      prepared,
      fusion,
      preparation.rows(prepared, kA),
      job.groups_along_k ? preparation.rows(prepared, kB) : preparation.operand(job.gemm, kB),
      tile,
      schedule.table(),
      needs_repair,
      queue.chip,
      queue.stream};

  note_kernel(kSm90Tiles[tile].name);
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

}  // namespace sm90

const GemmKernels kSm90Kernels{sm90::offer, sm90::fuses_groups, sm90::multiply,
                               sm90::multiply_groups};

}  // namespace gpuops::gpu
