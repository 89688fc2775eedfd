#include "gpu/gemm/groups.h"

#include "ops/call.h"
#include "ops/diagnostics.h"

namespace gpuops::gpu {

GroupSchedule::GroupSchedule(const GroupedGemm& job, TileShape tile, const Queue& queue)
    : job_(job), queue_(queue) {
  const GroupPlan plan = plan_groups(job, tile, queue.chip);
  workspace_ = queue.workspace(plan.partial_bytes + (job.groups.count + 1) * sizeof(GroupStart));
  char* const partials = writable(workspace_);
  table_ = {reinterpret_cast<GroupStart*>(partials + plan.partial_bytes),
            static_cast<uint32_t>(job.groups.count), static_cast<uint32_t>(plan.part_rows),
            static_cast<uint32_t>(plan.most_parts), plan.partial_bytes ? partials : nullptr};
  kernels::make_group_table(job, table_, queue.chip, queue.stream);
}

void GroupSchedule::finish() const {
  if (!table_.partials) return;
  note_kernel("group_partials");
  kernels::sum_group_partials(job_, table_, queue_.chip, queue_.stream);
}

void multiply_groups(const GroupedGemm& job, const Queue& queue) {
  TORCH_CHECK(job.groups.rows() + job.groups.count < kMostGroupedRows,
              "gpuops::", name_of(job.groups.ends.user),
              ": a GPU takes under 2^30 rows and groups together, but this call has ",
              job.groups.rows(), " and ", job.groups.count);
  if (job.has_products() && tuned_matmul && tuned_matmul->multiply(job, queue)) return;
  const int side = simt_tile_side(job);
  const GroupSchedule schedule(job, {side, side}, queue);
  if (!job.has_products()) return;
  note_kernel("grouped_simt");
  kernels::multiply_groups_simt(job, schedule.table(), queue.chip, queue.stream);
  schedule.finish();
}

}  // namespace gpuops::gpu
