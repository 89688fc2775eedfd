// Plans each job for the chip, and launches its kernels.
#include "gpu/gemm/groups.h"
#include "ops/call.h"
#include "ops/diagnostics.h"

namespace gpuops::gpu {
namespace {

Chip chip_within_cap(at::Device device) {
  Chip chip = vendor::describe_chip(device);
  if (feature_cap() != FeatureCap::kBest) {
    chip.table_bytes = kPortableTableBytes;
    chip.is_hopper = false;
    chip.dynamic_shared_bytes = 0;
  }
  return chip;
}

void scatter_by_filtering(const ScatterLayout& layout, const FilterPlan& plan, const Queue& queue) {
  note_kernel("scatter_filter");
  if (plan.combines) note_kernel("scatter_combine");
  kernels::scatter_by_filter(
      layout, plan, plan.combines ? writable(queue.workspace(plan.workspace_bytes)) : nullptr,
      queue.stream);
}

void scatter_by_sorting(const ScatterLayout& layout, const Queue& queue) {
  note_kernel("scatter_sorted");
  const SortedPlan plan = plan_sorted(layout);
  const at::Tensor pairs = queue.workspace(2 * int64_t{layout.positions()}, at::kInt);
  kernels::make_scatter_pairs(layout, reinterpret_cast<uint32_t*>(writable(pairs)), queue.stream);
  const at::Tensor sorted = vendor::sort_pairs(pairs, plan.key_bits);
  kernels::scatter_sorted(layout, plan, reinterpret_cast<uint32_t*>(readable(sorted)),
                          writable(queue.workspace(plan.workspace_bytes)), queue.stream);
}

void multiply_simt(const GemmLaunch& gemm, const Queue& queue) {
  note_kernel("matmul_simt");
  const SimtPlan plan = plan_simt(gemm, queue.chip);
  if (plan.splits == 1)
    return kernels::multiply_simt(gemm, plan, nullptr, queue.chip, queue.stream);
  note_kernel("split_k");
  const at::Tensor partials = queue.workspace(partial_bytes(gemm, plan.splits));
  kernels::multiply_simt(gemm, plan, writable(partials), queue.chip, queue.stream);
  kernels::sum_partials(gemm, readable(partials), plan.splits, queue.stream);
}

class GpuKernels final : public Kernels {
  void copy(const CopyJob& job, at::Device device) const override { gpu::copy(job, Queue(device)); }

  void gather(const GatherJob& job, at::Device device) const override {
    gpu::gather(job, Queue(device));
  }

  void check(const IndexCheck& job, at::Device device) const override {
    const Queue queue(device);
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

  void scatter_sum(const ScatterJob& job, at::Device device) const override {
    const int64_t positions = count_points(job.positions);
    TORCH_CHECK(positions < kInt32Bound && job.result_rows() < kInt32Bound,
                "gpuops::scatter_sum: a GPU takes under 2^31 indices and under 2^31 result rows "
                "(size times batches), but this call has ",
                positions, " and ", job.result_rows());
    const Queue queue(device);
    const ScatterLayout layout = lay_out(job);
    const FilterPlan filter = plan_filter(layout, queue.chip);
    if (const FixedPlan plan = plan_fixed_point(layout, filter, queue.chip); plan.slots > 0) {
      note_kernel("scatter_fixed_point");
      return kernels::scatter_in_fixed_point(
          layout, plan, writable(queue.workspace(plan.workspace_bytes)), queue.stream);
    }
    filter.blocks > 0 ? scatter_by_filtering(layout, filter, queue)
                      : scatter_by_sorting(layout, queue);
  }

  void multiply(const Gemm& gemm, at::Device device) const override {
    const Queue queue(device);
    for_each_gemm_launch(gemm, [&](const GemmLaunch& launch) {
      if (!tuned_matmul || !tuned_matmul->multiply(launch, queue)) multiply_simt(launch, queue);
    });
  }

  bool prefers_aten(const Gemm& gemm, at::Device device) const override {
    bool prefers = vendor::library_is_preferred(gemm.dtype, device);
    if (!prefers || gemm.batch.size() > kBatchAxes) return prefers;
    const Chip chip = chip_within_cap(device);
    for_each_gemm_launch(gemm, [&](const GemmLaunch& launch) {
      prefers = !tuned_matmul || !tuned_matmul->beats_library(launch, chip);
    });
    return prefers;
  }

  void multiply(const GroupedGemm& job, at::Device device) const override {
    multiply_groups(job, Queue(device));
  }

  // ATen's route pads the groups, which pays only where it brings tensor cores.
  bool prefers_aten(const GroupedGemm& job, at::Device device) const override {
    return is_half(job.gemm.dtype) && vendor::library_is_preferred(job.gemm.dtype, device) &&
           !(tuned_matmul && chip_within_cap(device).is_hopper);
  }
};

}  // namespace

Queue::Queue(at::Device target)
    : guard_(target),
      device(target),
      stream(vendor::current_stream(target)),
      chip(chip_within_cap(target)) {}

void copy(const CopyJob& job, const Queue& queue) {
  for_each_copy_launch(job, queue.chip, [&](const CopyLaunch& launch) {
    switch (launch.kernel) {
      case CopyKernel::kRuns:
        note_kernel("copy_runs");
        return kernels::copy_runs(launch, queue.stream);
      case CopyKernel::kTransposed:
        note_kernel("copy_transposed");
        return kernels::copy_transposed(launch, queue.stream);
      case CopyKernel::kInterleave:
        note_kernel("copy_interleave");
        return kernels::copy_interleave(launch, queue.stream);
    }
  });
}

void gather(const GatherJob& job, const Queue& queue) {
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

const Backend& backend() {
  static const GpuKernels kernels;
  static const Backend backend{vendor::allocate, &kernels};
  return backend;
}

}  // namespace gpuops::gpu
