#include "gpu/gemm/groups.h"

#include "ops/call.h"
#include "ops/diagnostics.h"

namespace gpuops::gpu {

GroupSchedule::GroupSchedule(const GroupedGemm& job, TileShape tile, const Queue& queue,
                             const Fusion& fusion)
    : job_(job), queue_(queue) {
  if (job.is_dense()) return;
  const GroupPlan plan = plan_groups(job, tile, queue.chip);
  workspace_ = queue.workspace(plan.partial_bytes + (job.groups.count + 1) * sizeof(GroupStart));
  char* const partials = writable(workspace_);
  table_ = {reinterpret_cast<GroupStart*>(partials + plan.partial_bytes),
            static_cast<uint32_t>(job.groups.count), static_cast<uint32_t>(plan.part_rows),
            static_cast<uint32_t>(plan.max_parts), plan.partial_bytes ? partials : nullptr};
  kernels::make_group_table(job, table_, spare_rows_of(job, fusion), queue.chip, queue.stream);
}

void GroupSchedule::finish() const {
  if (!table_.partials) return;
  note_kernel("group_partials");
  kernels::sum_group_partials(job_, table_, queue_.chip, queue_.stream);
}

}  // namespace gpuops::gpu
