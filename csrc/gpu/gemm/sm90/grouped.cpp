#include "gpu/gemm/sm90/grouped.h"

#include "gpu/gemm/groups.h"
#include "gpu/gemm/sm90/operands.h"
#include "ops/diagnostics.h"

namespace gpuops::gpu::sm90 {

void multiply_groups_on_tensor_cores(const GroupedGemm& job, const Queue& queue) {
  const int shape = choose_grouped_shape(job);
  const GroupSchedule schedule(job, kTileShapes[shape], queue);
  Preparation preparation(job.gemm.dtype, queue);
  GroupedGemm prepared = job;
  preparation.gather_if_quicker(prepared);
  const auto a = preparation.rows(prepared, kA);
  const auto b =
      job.groups_along_k ? preparation.rows(prepared, kB) : preparation.operand(job.gemm, kB);

  note_kernel(job.groups_along_k ? "sm90_grouped_outer" : "sm90_grouped_rows");
  note_kernel(shape_name(shape));
  (job.groups_along_k ? kernels::sm90::sum_group_outer_products
                      : kernels::sm90::multiply_group_rows)(prepared, a, b, shape, schedule.table(),
                                                            preparation.needs_repair(), queue.chip,
                                                            queue.stream);
  if (preparation.needs_repair()) {
    kernels::repair_groups(job, schedule.table(), preparation.needs_repair(), queue.chip,
                           queue.stream);
  }
  schedule.finish();
}

}  // namespace gpuops::gpu::sm90
