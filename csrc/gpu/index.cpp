#include "gpu/queue.h"
#include "ops/call.h"
#include "ops/diagnostics.h"

namespace gpuops::gpu {

void run(const GatherJob& job, const Queue& queue) {
  for_each_gather_launch(job, queue.chip, [&](const GatherLaunch& launch) {
    if constexpr (kernels::kHasCudaTwins) {
      if (launch.staging.stages > 0) {
        note_kernel("gather_pipelined");
        return kernels::gather_pipelined(launch, queue.stream);
      }
    }
    note_kernel(launch.is_staged      ? "gather_staged"
                : launch.cut.in_slots ? "gather_slots"
                                      : "gather_words");
    kernels::gather(launch, queue.stream);
  });
}

void run(const IndexCheck& job, const Queue& queue) {
  note_kernel("check_indices");
  // Each line takes a launch, so lines run along the longest axis.
  Axes<1> axes = in_memory_order(job.axes, 0);
  std::sort(axes.begin(), axes.end(), [](auto& a, auto& b) { return a.size > b.size; });
  for_each_line(axes, 0, count_points(axes), [&](const Offsets<1>& at, int64_t count) {
    Indices line = job.indices;
    line.data += at[0];
    kernels::check_indices(line, count, innermost_stride(axes)[0], queue.stream);
  });
}

void run(const SortJob& job, const Queue& queue) {
  const SortPlan plan = plan_sort(job, queue.chip.sm_count);
  note_kernel(plan.passes > 1 ? "sort_radix" : "sort_counting");
  const bool needs_workspace = plan.passes > 1 || job.count > kSortTile;
  kernels::sort_positions(
      job, plan, needs_workspace ? writable(queue.workspace(plan.workspace_bytes)) : nullptr,
      queue.stream);
}

}  // namespace gpuops::gpu
