// The sm80 family: half types on mma.sync, and what its kernel needs around it.
#include "gpu/gemm/cuda/operands.h"
#include "gpu/gemm/families.h"
#include "gpu/gemm/groups.h"
#include "kernels/gemm/sm80/launch.h"
#include "ops/diagnostics.h"

namespace gpuops::gpu {
namespace sm80 {

template <class Job>
bool takes(const Job& job, const GemmLaunch& gemm, const Chip& chip) {
  return suits_sm80(gemm) && chip.forced.kernel != GemmKernel::kSimt && suits_tensor_cores(job);
}

void launch(const kernels::sm80::Product& product, const Queue& queue) {
  note_kernel(sm80_tile_name(product.plan.tile));
  if (!product.fusion.activation.is_none())
    note_kernel(product.fusion.is_backward() ? "sm80_activation_gradient" : "sm80_activation");
  kernels::sm80::multiply(product, queue.chip, queue.stream);
}

// Nobody has measured these cards against cuBLAS.
Offer offer(const GemmLaunch& gemm, const Fusion& fusion, const Chip& chip) {
  return {!fusion.activation.is_none() && takes(gemm, gemm, chip) && suits_fusion(gemm, fusion) &&
              plan_sm80(gemm, chip).splits == 1,
          false};
}

bool fuses_groups(const GroupedGemm& job, const Fusion& fusion, const Chip& chip) {
  return takes(job, job.gemm, chip) && suits_fusion(job.gemm, fusion);
}

void multiply(const GemmLaunch& gemm, const Fusion& fusion, const Queue& queue) {
  if (!takes(gemm, gemm, queue.chip)) return kSimtKernels.multiply(gemm, fusion, queue);
  const Sm80Plan plan = plan_sm80(gemm, queue.chip);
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
}

void multiply_groups(const GroupedGemm& job, const Fusion& fusion, const Queue& queue) {
  if (!takes(job, job.gemm, queue.chip)) return kSimtKernels.multiply_groups(job, fusion, queue);
  int tile = choose_sm80_tile(job, queue.chip);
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
}

}  // namespace sm80

const GemmKernels kSm80Kernels{sm80::offer, sm80::fuses_groups, sm80::multiply,
                               sm80::multiply_groups};

}  // namespace gpuops::gpu
