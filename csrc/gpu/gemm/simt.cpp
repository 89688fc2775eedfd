#include "gpu/gemm/families.h"
#include "gpu/gemm/groups.h"
#include "ops/call.h"
#include "ops/diagnostics.h"

namespace gpuops::gpu {
namespace simt {

Offer offer(const GemmLaunch&, const Fusion&, const Chip&) { return {}; }

bool fuses_groups(const GroupedGemm&, const Fusion&, const Chip&) { return false; }

void multiply(const GemmLaunch& gemm, const Fusion&, const Queue& queue) {
  note_kernel("matmul_simt");
  const SimtPlan plan = plan_simt(gemm, queue.chip);
  if (plan.splits == 1)
    return kernels::multiply_simt(gemm, plan, nullptr, queue.chip, queue.stream);
  note_kernel("split_k");
  const at::Tensor partials = queue.workspace(partial_bytes(gemm, plan.splits));
  kernels::multiply_simt(gemm, plan, writable(partials), queue.chip, queue.stream);
  kernels::sum_partials(gemm, readable(partials), plan.splits, queue.stream);
}

void multiply_groups(const GroupedGemm& job, const Fusion&, const Queue& queue) {
  const int side = simt_tile_side(job);
  const GroupSchedule schedule(job, {side, side}, queue);
  if (!job.has_products()) return;
  note_kernel("grouped_simt");
  kernels::multiply_groups_simt(job, schedule.table(), queue.chip, queue.stream);
  schedule.finish();
}

}  // namespace simt

const GemmKernels kSimtKernels{simt::offer, simt::fuses_groups, simt::multiply,
                               simt::multiply_groups};

}  // namespace gpuops::gpu
