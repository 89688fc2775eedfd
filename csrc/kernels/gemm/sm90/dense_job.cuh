// matmul's tiles. TMA loads both operands, in any of the four layouts.
#pragma once

#include "kernels/gemm/sm90/persistent.cuh"
#include "kernels/gemm/sm90/tensor_map.cuh"

namespace gpuops::kernels::sm90 {

template <class Tile, template <class> class StoreOf>
struct DenseJob {
  using Store = StoreOf<Tile>;
  static constexpr bool kIsFused = !std::is_same_v<Store, TileStore<Tile>>;
  static constexpr int kProducerRegisters = 40;

  MappedOperand a, b;
  MappedResult c;
  GemmLaunch gemm;
  Sm90Plan plan;
  Scratch scratch;
  ColumnTiling columns;
  uint32_t tiles_m;  // in clusters
  FastDivider tiles_n, tiles, splits, batch_inner;
  uint32_t count, steps, steps_per_split, stage_bytes;
  Fusion fusion;

  struct Work {
    int32_t row, column, first_step, steps, split, entry, batch_inner, batch_outer;
  };

  GPUOPS_DEVICE uint32_t cluster() const { return plan.cluster; }
  GPUOPS_DEVICE uint32_t producer_arrivals() const { return 1; }
  GPUOPS_DEVICE uint32_t work_count() const { return count; }
  GPUOPS_DEVICE bool is_producer(int warp) const { return warp == 0 && elect_sync(); }

  GPUOPS_DEVICE void prefetch() const {
    prefetch_tensormap(a.map);
    prefetch_tensormap(b.map);
    if (c.is_mapped) prefetch_tensormap(c.map);
  }

  // With an odd number of tile rows, the last pair's second block works on rows past the end.
  GPUOPS_DEVICE Work work(uint32_t i) const {
    const uint32_t product = tiles.divide(i), entry = splits.divide(product);
    const uint32_t split = product - entry * splits.divisor, outer = batch_inner.divide(entry);
    const TilePlace place =
        swizzled_raster(i - product * tiles.divisor, tiles_m, tiles_n, plan.swizzle);
    const uint32_t first_step = split * steps_per_split;
    return {int32_t((place.m * plan.cluster + (blockIdx.x & (plan.cluster - 1))) * Tile::kRows),
            int32_t(place.n * (kIsFused ? columns.per_tile : Tile::kColumns)),
            int32_t(first_step),
            int32_t(smaller(steps_per_split, steps - first_step)),
            int32_t(split),
            int32_t(entry),
            int32_t(entry - outer * batch_inner.divisor),
            int32_t(outer)};
  }

  GPUOPS_DEVICE void produce(const Work& work, Pipeline<Tile>& pipeline) const {
#pragma unroll 1
    for (int step = work.first_step; step < work.first_step + work.steps; ++step) {
#pragma unroll 1
      for (int part = 0; part < Tile::kParts; ++part) {
        const auto stage = pipeline.wait_to_fill();
        const int k = step * kBlockK;
        mbarrier_expect_tx(stage.full, stage_bytes);
        b.load<Tile::kColumns>(stage.b, {work.column, k, part, work.batch_inner, work.batch_outer},
                               stage.full, plan.cluster > 1, kIsFused ? columns.half_gap : 0);
        a.load<Tile::kRows>(stage.a, {work.row, k, part, work.batch_inner, work.batch_outer},
                            stage.full);
      }
    }
  }

  // The layouts are immediates of the instruction. Choosing here, not per kernel, lets the four
  // share everything else, and the build takes a quarter of the time.
  GPUOPS_DEVICE void multiply(const Work& work, Pipeline<Tile>& pipeline, Consumer consumer,
                              Accumulators<Tile>& acc) const {
    // A fused product has a K-major a.
    const bool a_is_k_major = kIsFused || a.is_k_major;
    if (a_is_k_major && b.is_k_major) {
      MainLoop<Tile, true, true, false>{pipeline, consumer}.multiply(acc, work.steps);
    } else if (a_is_k_major) {
      MainLoop<Tile, true, false, false>{pipeline, consumer}.multiply(acc, work.steps);
    } else if (b.is_k_major) {
      MainLoop<Tile, false, true, false>{pipeline, consumer}.multiply(acc, work.steps);
    } else {
      MainLoop<Tile, false, false, false>{pipeline, consumer}.multiply(acc, work.steps);
    }
  }

  GPUOPS_DEVICE OutputTile output_tile(const Work& work) const {
    using T = typename Tile::Result;
    OutputTile to{gemm.operand<T>(kC, work.batch_inner, work.batch_outer),
                  gemm.operand<T>(kBias, work.batch_inner, work.batch_outer),
                  work.row,
                  work.column,
                  int32_t(gemm.m),
                  columns.end,
                  c.get(),
                  /*ends_with_map=*/true,
                  work.batch_inner,
                  work.batch_outer,
                  plan.splits > 1 || gemm.has_accumulator_result(),
                  scratch.needs_repair};
    if (plan.splits > 1) {
      to.c = partial_sums<float>(gemm, scratch.partials, work.split, work.entry);
      to.bias.data = nullptr;
    }
    return to;
  }
};

template <class T, int Shape, template <class> class Store = TileStore>
void launch_dense(const GemmLaunch& gemm, const Operand& a, const Operand& b, const Sm90Plan& plan,
                  const Scratch& scratch, const Chip& chip, Stream stream,
                  const Fusion& fusion = {}) {
  using Chosen = Tile<T, Shape>;
  // A short a loads only the rows it has. The rest of the stage feeds sums that are never written.
  const int a_lines = a.is_k_major ? smaller(Chosen::kRows, round_up(gemm.m, 8)) : Chosen::kRows;
  const uint32_t tiles_m = ceil_div(gemm.m, Chosen::kRows * plan.cluster);
  const auto columns = ColumnTiling::of<Chosen>(gemm.n, fusion);
  const uint32_t tiles_n = columns.tiles(), steps = ceil_div(gemm.k, kBlockK);
  const DenseJob<Chosen, Store> job{
      MappedOperand::of(a, a_lines),
      MappedOperand::of(b, plan.cluster > 1 ? Chosen::kColumns : columns.per_tile, plan.cluster),
      plan.splits > 1 || !fusion.activation.is_none() ? MappedResult{} : MappedResult::of(gemm),
      gemm,
      plan,
      scratch,
      columns,
      tiles_m,
      FastDivider::of(tiles_n),
      FastDivider::of(tiles_m * tiles_n),
      FastDivider::of(plan.splits),
      FastDivider::of(gemm.batch_size[0]),
      static_cast<uint32_t>(tiles_m * tiles_n * plan.splits * gemm.batch()),
      steps,
      ceil_div(steps, static_cast<uint32_t>(plan.splits)),
      static_cast<uint32_t>((a_lines + Chosen::kColumns) * 128),
      fusion};
  const int64_t fills = int64_t{job.steps_per_split} * Chosen::kParts *
                        ceil_div(job.count, plan.blocks / plan.cluster);
  launch_persistent<Chosen>(job, plan.blocks, plan.cluster, fills, chip, stream);
}

}  // namespace gpuops::kernels::sm90
