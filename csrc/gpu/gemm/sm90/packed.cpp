// What Hopper's kernel for quantised weights needs around it.
#include "gpu/gemm/cuda/operands.h"
#include "gpu/gemm/groups.h"
#include "gpu/quantized.h"
#include "kernels/gemm/sm90/launch.h"
#include "ops/diagnostics.h"

namespace gpuops::gpu::sm90 {

void multiply_packed(const GroupedGemm& job, const PackedMatrices& weights, const Fusion& fusion,
                     const PackedTiling& tiling, const Queue& queue) {
  const GemmLaunch& gemm = job.gemm;
  const GroupSchedule schedule(job, {tiling.tokens}, queue, fusion);
  Preparation preparation(gemm.dtypes[kA], queue);
  GroupedGemm prepared = job;
  if (job.is_dense()) prepared.groups.ends.bound = gemm.m;
  if (job.picker.has_index()) preparation.gather(prepared);
  const kernels::sm90::PackedLaunch launch{gemm,
                                           fusion,
                                           preparation.rows(prepared, kA),
                                           weights,
                                           tiling,
                                           schedule.table(),
                                           preparation.partials(gemm, tiling.splits),
                                           queue.chip,
                                           queue.stream};
  note_kernel("sm90_packed");
  note_kernel(kSm90Tiles[tiling.tile].name);
  (gemm.dtypes[kA] == DType::kFloat16 ? kernels::sm90::multiply_packed<Float16>
                                      : kernels::sm90::multiply_packed<BFloat16>)(launch);
  if (tiling.splits == 1) return;
  note_kernel("split_k");
  kernels::sum_partials(gemm, launch.partials, tiling.splits, queue.stream);
}

}  // namespace gpuops::gpu::sm90
