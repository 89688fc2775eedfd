#include "gpu/queue.h"
#include "ops/call.h"
#include "ops/diagnostics.h"

namespace gpuops::gpu {
namespace {

void scatter_by_filtering(const ScatterLayout& layout, const FilterPlan& plan, const Queue& queue) {
  note_kernel("scatter_filter");
  if (plan.combines) note_kernel("scatter_combine");
  kernels::scatter_by_filter(
      layout, plan, plan.combines ? writable(queue.workspace(plan.workspace_bytes)) : nullptr,
      queue.stream);
}

void scatter_by_sorting(const ScatterLayout& layout, const Queue& queue) {
  const int64_t count = layout.positions();
  const at::Tensor lists = queue.workspace(2 * count + layout.rows(), at::kInt);
  auto* const order = reinterpret_cast<uint32_t*>(writable(lists));
  const SortedPositions sorted{reinterpret_cast<int32_t*>(order + count), order, order + 2 * count};
  const std::optional<SegmentJob> segments = as_segments(layout, sorted, queue.chip);
  SortJob sort{layout.indices,
               count,
               layout.index_positions.stride[0],
               writable(lists),
               reinterpret_cast<char*>(sorted.offsets),
               false};
  if (!segments || layout.batches > 1 || layout.index_positions.rank > 1) {
    kernels::make_scatter_keys(layout, sorted.keys, queue.stream);
    sort.indices = {reinterpret_cast<char*>(sorted.keys), layout.rows(), false, IndexMode::kPad,
                    layout.indices.op};
    sort.stride = sizeof(int32_t);
  }
  run(sort, queue);
  if (segments) return run(*segments, queue);
  note_kernel("scatter_sorted");
  const SortedPlan plan = plan_sorted(layout);
  kernels::scatter_sorted(layout, plan, sorted, writable(queue.workspace(plan.workspace_bytes)),
                          queue.stream);
}

template <class Job, class Start>
void run_in_tiles(const Job& job, const Groups& groups, const SegmentPlan& plan, const Queue& queue,
                  Start start) {
  if (plan.workspace_bytes == 0) return start(job, plan, nullptr, queue.stream);
  const at::Tensor workspace = queue.workspace(plan.workspace_bytes);
  if (plan.is_cut_first) kernels::cut_merge_path(groups, plan, writable(workspace), queue.stream);
  start(job, plan, writable(workspace), queue.stream);
}

}  // namespace

void run(const SegmentJob& job, const Queue& queue) {
  const SegmentPlan plan = plan_segments(job, queue.chip);
  note_kernel("segment_reduce");
  if (plan.tiles.divisor > 1) note_kernel("segment_join");
  run_in_tiles(job, job.entries.groups, plan, queue, kernels::reduce_segments);
}

void run(const EntryJob& job, const Queue& queue) {
  note_kernel(job.is_dot() ? "entry_dots" : "entry_groups");
  run_in_tiles(job, job.entries.groups, plan_entries(job, queue.chip), queue,
               kernels::compute_entries);
}

void run(const SoftmaxJob& job, const Queue& queue) {
  const SegmentPlan plan = plan_softmax(job, queue.chip);
  note_kernel("segment_softmax");
  if (plan.tiles.divisor > 1) note_kernel("segment_join");
  run_in_tiles(job, job.summary.entries.groups, plan, queue, kernels::normalise_segments);
}

void run(const ScatterJob& job, const Queue& queue) {
  const ScatterLayout layout = lay_out(job);
  const FilterPlan filter = plan_filter(layout, queue.chip);
  if (const FixedPlan plan = plan_fixed_point(layout, filter, queue.chip); plan.bins > 0) {
    note_kernel("scatter_fixed_point");
    return kernels::scatter_in_fixed_point(
        layout, plan, writable(queue.workspace(plan.workspace_bytes)), queue.stream);
  }
  filter.blocks > 0 ? scatter_by_filtering(layout, filter, queue)
                    : scatter_by_sorting(layout, queue);
}

}  // namespace gpuops::gpu
