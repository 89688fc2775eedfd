#include "gpu/gemm/sm90/grouped.h"

#include "gpu/gemm/groups.h"
#include "gpu/gemm/sm90/operands.h"
#include "ops/diagnostics.h"

namespace gpuops::gpu::hopper {

void multiply_groups_on_tensor_cores(const GroupedGemm& job, const Queue& queue) {
  const int shape = choose_grouped_shape(job);
  const GroupSchedule schedule(job, kTileShapes[shape], queue);
  Preparation preparation(job.gemm.number, queue);
  GroupedGemm prepared = job;
  preparation.gather_if_quicker(prepared);
  const auto a = preparation.rows(prepared, kA);
  const auto b =
      job.cuts_depth ? preparation.rows(prepared, kB) : preparation.operand(job.gemm, kB);

  note_kernel(job.cuts_depth ? "hopper_grouped_outer" : "hopper_grouped_rows");
  note_kernel(shape_name(shape));
  (job.cuts_depth ? kernels::hopper::sum_group_outer_products
                  : kernels::hopper::multiply_group_rows)(prepared, a, b, shape, schedule.table(),
                                                          preparation.out_of_range(), queue.chip,
                                                          queue.stream);
  if (preparation.out_of_range()) {
    kernels::repair_groups(job, schedule.table(), preparation.out_of_range(), queue.chip,
                           queue.stream);
  }
  schedule.finish();
}

}  // namespace gpuops::gpu::hopper
