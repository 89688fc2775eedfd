// What the two grouped kernels share: their arguments, and a producer warpgroup that gathers.
#pragma once

#include "kernels/gemm/sm90/persistent.cuh"
#include "kernels/gemm/sm90/row_copier.cuh"
#include "kernels/gemm/sm90/tensor_map.cuh"

namespace gpuops::kernels::sm90 {

struct GroupedJob {
  static constexpr int kProducerRegisters = 56;
  static constexpr bool kKnowsItsTiles = false;  // the kernel ahead writes their table

  MappedOperand a, b;
  MappedResult c;
  RowCopier a_rows, b_rows;
  GroupedGemm job;
  GroupTable table;
  FastDivider tiles_n, tiles_per_part;
  uint32_t* needs_repair;
  uint32_t swizzle;
  bool threads_copy;  // else TMA loads everything
  ColumnTiling columns;
  Fusion fusion;

  GPUOPS_DEVICE uint32_t sharer_bits() const { return 0; }
  // Thread 0 arrives with the bytes that TMA will load, and copying threads as they finish.
  GPUOPS_DEVICE uint32_t producer_arrivals() const { return threads_copy ? 1 + kWarpGroup : 1; }
  GPUOPS_DEVICE bool is_producer(int) const { return threads_copy || threadIdx.x == 0; }
  GPUOPS_DEVICE uint32_t work_count() const { return table.parts() * tiles_per_part.divisor; }

  GPUOPS_DEVICE void prefetch() const {
    prefetch_tensormap(a.map);
    prefetch_tensormap(b.map);
    if (c.is_mapped) prefetch_tensormap(c.map);
  }

  template <class Tile>
  static GroupedJob of(const GroupedLaunch& launch) {
    const GroupedGemm& job = launch.job;
    GemmLaunch results = job.gemm;
    if (!job.groups_along_k) results.batch_size[0] = 1;
    const auto columns = ColumnTiling::of<Tile>(job.gemm.n, launch.fusion);
    const int64_t tiles_m = job.groups_along_k ? ceil_div(job.gemm.m, Tile::kRows) : 1;
    return {
        MappedOperand::of(launch.a, Tile::kRows),
        MappedOperand::of(launch.b, columns.per_tile, streams_weights(job)),
        launch.fusion.activation.is_none() ? MappedResult::of(results, kWarpRows) : MappedResult{},
        RowCopier::of(launch.a),
        RowCopier::of(launch.b),
        job,
        launch.table,
        FastDivider::of(columns.tiles()),
        FastDivider::of(tiles_m * columns.tiles()),
        launch.needs_repair,
        uint32_t(raster_swizzle(launch.chip)),
        job.groups_along_k || job.picker.has_index(),
        columns,
        launch.fusion};
  }
};

template <class Tile, class Job>
void launch_grouped(const GroupedLaunch& launch) {
  const Job job{GroupedJob::of<Tile>(launch)};
  const int64_t max_work = int64_t{launch.table.max_parts} * job.tiles_per_part.divisor;
  const int blocks = smaller(max_work, Tile::kBlocksAtOnce * launch.chip.sm_count);
  const auto layout = SharedLayout::of<Tile>(Tile::kRows, Tile::kColumns, Tile::kBufferBytes,
                                             kInt32Bound, ceil_div(blocks, launch.chip.sm_count));
  launch_persistent<Tile>(job, layout, blocks, 1, launch.stream);
}

// Launches Job, in the launch's dtype and tile.
template <template <class> class Job>
void launch_plain(const GroupedLaunch& launch) {
  with_tensor_core_type(launch.job.gemm.dtypes[kA], [&](auto value) {
    using T = decltype(value);
    with_tile<std::is_same_v<T, float> ? kFloat32Use : kGroupedUse>(
        launch.tile, [&](auto tile) { launch_grouped<Tile<T, tile>, Job<Tile<T, tile>>>(launch); });
  });
}

}  // namespace gpuops::kernels::sm90
