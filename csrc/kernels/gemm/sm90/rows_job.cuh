// grouped_matmul's tiles. Each lies within one group, so the last of a group may be partly empty.
#pragma once

#include "kernels/gemm/sm90/fused_stores.cuh"
#include "kernels/gemm/sm90/grouped_job.cuh"

namespace gpuops::kernels::sm90 {

template <class Tile, template <class> class StoreOf>
struct RowsJob : GroupedJob {
  using Store = StoreOf<Tile>;
  // The backward epilogue needs every register that the producer can spare.
  static constexpr int kProducerRegisters =
      std::is_same_v<Store, GradientStore<Tile>> ? 40 : GroupedJob::kProducerRegisters;
  static constexpr bool kMayBeGated = std::is_same_v<Store, ActivationStore<Tile>>;

  struct Work {
    int32_t group, row, end_row, column, steps;
  };

  GPUOPS_DEVICE Work work(uint32_t i) const {
    const GroupPart group = table.group(table.find(&GroupStart::part, tiles_per_part.divide(i)));
    const TilePlace place =
        swizzled_raster(i - group.first_part * tiles_n.divisor, group.parts, tiles_n, swizzle);
    return {int32_t(group.group), int32_t(group.first_row + place.m * Tile::kRows),
            int32_t(group.end_row),
            int32_t(place.n * (kMayBeGated ? columns.per_tile : Tile::kColumns)),
            ceil_div(int32_t(job.gemm.k), kBlockK)};
  }

  GPUOPS_DEVICE void produce(const Work& work, Pipeline<Tile>& pipeline, int) const {
    ThreadRows<Tile::kRows> rows{};
    if (threads_copy) {
      const uint32_t end = smaller(int64_t{work.row} + Tile::kRows, work.end_row);
      rows = RowStream(job.picker, work.row, end).next<Tile::kRows>(0);
    }
#pragma unroll 1
    for (int k = 0; k < work.steps * kBlockK; k += kBlockK) {
#pragma unroll 1
      for (int part = 0; part < Tile::kParts; ++part) {
        const auto stage = pipeline.wait_to_fill();
        if (threadIdx.x == 0) {
          mbarrier_expect_tx(stage.full, Tile::kStageBytes - (threads_copy ? Tile::kABytes : 0));
          b.load(stage.b, Tile::kColumns, {work.column, k, part, work.group, 0}, stage.full,
                 kMayBeGated ? columns.half_gap : 0);
          // Rows of the next group come along, and feed sums that are never written.
          if (!threads_copy) a.load(stage.a, Tile::kRows, {work.row, k, part, 0, 0}, stage.full);
        }
        if (!threads_copy) continue;
        a_rows.copy<1>(stage.a, rows, k, part);
        cp_async_mbarrier_arrive(stage.full);
      }
    }
  }

  // A warpgroup without rows leaves the tensor cores to the other one.
  GPUOPS_DEVICE void multiply(const Work& work, Pipeline<Tile>& pipeline, Consumer consumer,
                              Accumulators<Tile>& acc) const {
    if (!Tile::kIsPingPong && work.row + consumer.first_row<Tile>() >= work.end_row) {
      pipeline.pass_over(work.steps * Tile::kParts);
    } else if (b.is_k_major) {
      MainLoop<Tile, true, true, true>{pipeline, consumer}.multiply(acc, work.steps);
    } else {
      MainLoop<Tile, true, false, true>{pipeline, consumer}.multiply(acc, work.steps);
    }
  }

  GPUOPS_DEVICE OutputTile output_tile(const Work& work) const {
    return {job.gemm.matrix[kC],
            job.gemm.operand<typename Tile::Result>(kBias, work.group, 0),
            work.row,
            work.column,
            work.end_row,
            columns.end,
            c.get(),
            0,
            0,
            job.gemm.has_accumulator_result(),
            needs_repair};
  }
};

}  // namespace gpuops::kernels::sm90
