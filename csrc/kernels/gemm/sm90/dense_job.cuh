// matmul's tiles. TMA loads both operands, in any of the four layouts, and one warp issues the
// loads of each.
#pragma once

#include <tuple>

#include "kernels/gemm/sm90/persistent.cuh"
#include "kernels/gemm/sm90/swapped_store.cuh"
#include "kernels/gemm/sm90/tensor_map.cuh"

namespace gpuops::kernels::sm90 {

// The rows of the tiles with operand a, or their columns with b.
struct TileSide {
  MappedOperand operand;
  int32_t length, per_tile;  // of what is stored, which gating halves
  int32_t last_start;
  int32_t lines, half_gap, loaded_bytes;
  // The blocks of a cluster that have the same lines take turns to load a step for all. Their ranks
  // differ in the bits from `turn_shift` on.
  uint32_t turns, turn_shift, first_blocks;

  // `which` is the caller's operand, whichever side it lies along.
  static TileSide of(const DenseLaunch& launch, GemmOperand which, int lines, int turns,
                     int turn_shift) {
    const Operand& operand = which == kA ? launch.a : launch.b;
    const bool is_gated = which == kB && launch.fusion.activation.is_gated;
    const int32_t length = operand.lines / (1 + is_gated), per_tile = lines / (1 + is_gated);
    // A short operand loads only the lines that it has. The others feed sums that are not written.
    // float32 would take those of b for an overflow.
    const int box_lines = which == kB && launch.needs_repair ? per_tile : smaller(per_tile, length);
    // TMA is slow to load lines past the end, so the last tile overlaps the one before, and writes
    // the same bits. Columns of c, and lines that are not K-major, start on 16 bytes.
    const int32_t last_start =
        round_up(larger(length - per_tile, 0), which == kA && operand.is_k_major ? 1 : 8);
    uint32_t blocks = 0;
    for (int turn = 0; turns > 1 && turn < turns; ++turn) blocks |= 1 << (turn << turn_shift);
    return {MappedOperand::of(operand, box_lines),
            length,
            per_tile,
            last_start,
            lines,
            is_gated ? length : 0,
            128 * (operand.is_k_major ? box_lines * (1 + is_gated) : lines),
            uint32_t(turns),
            uint32_t(turn_shift),
            blocks};
  }

  GPUOPS_DEVICE int32_t start_of(uint32_t tile) const {
    return smaller(tile * per_tile, uint32_t(last_start));
  }
  GPUOPS_DEVICE uint32_t own_turn() const { return blockIdx.x >> turn_shift & (turns - 1); }
};

template <class Tile, template <class> class StoreOf>
struct DenseJob {
  using Store = StoreOf<Tile>;
  static constexpr bool kIsSwapped = Store::kUse == kSwappedUse;
  static constexpr int kProducerRegisters = Tile::kConsumerWarps > 8 ? 32 : 40;
  static constexpr bool kKnowsItsTiles = true;

  TileSide sides[2];
  MappedResult c;
  GemmLaunch gemm;  // transposed, if swapped
  Fusion fusion;
  char* partials;
  uint32_t* needs_repair;
  uint32_t sharers_log2, swizzle, clusters_m;
  FastDivider clusters_n, clusters, splits, batch_inner;
  uint32_t count, steps, steps_per_split;
  SwappedStaging staging;

  struct Work {
    int32_t row, column, first_step, steps, split, entry, batch_inner, batch_outer;
  };

  GPUOPS_DEVICE uint32_t sharer_bits() const { return sharers_log2; }
  GPUOPS_DEVICE uint32_t producer_arrivals() const { return 2; }
  GPUOPS_DEVICE uint32_t work_count() const { return count; }
  GPUOPS_DEVICE bool is_producer(int warp) const { return warp < 2 && elect_sync(); }

  GPUOPS_DEVICE void prefetch() const {
    prefetch_tensormap(sides[kA].operand.map);
    prefetch_tensormap(sides[kB].operand.map);
    if (c.is_mapped) prefetch_tensormap(c.map);
  }

  // The splits of a tile are neighbours. A cluster's tiles past the end repeat the last one.
  GPUOPS_DEVICE Work work(uint32_t i) const { return work(i, clusters_m); }

  // Among the first rows of clusters.
  GPUOPS_DEVICE Work work(uint32_t i, uint32_t rows) const {
    const uint32_t tile = splits.divide(i), split = i - tile * splits.divisor;
    const uint32_t entry = clusters.divide(tile), outer = batch_inner.divide(entry);
    const TilePlace place =
        swizzled_raster(tile - entry * clusters.divisor, rows, clusters_n, swizzle);
    const uint32_t first_step = split * steps_per_split;
    // The blocks that share b differ in their rows, and those that share a in their columns.
    return {sides[kA].start_of(place.m * sides[kB].turns + sides[kB].own_turn()),
            sides[kB].start_of(place.n * sides[kA].turns + sides[kA].own_turn()),
            int32_t(first_step),
            int32_t(smaller(steps_per_split, steps - first_step)),
            int32_t(split),
            int32_t(entry),
            int32_t(entry - outer * batch_inner.divisor),
            int32_t(outer)};
  }

  GPUOPS_DEVICE void produce(const Work& work, Pipeline<Tile>& pipeline, int which) const {
    const TileSide& side = sides[which];
    const uint32_t turn = side.own_turn(), rank = cluster_rank();
    const uint16_t blocks = side.first_blocks << (rank - (turn << side.turn_shift));
    const int line = which == kA ? work.row : work.column;
    const uint32_t turn_mask = side.turns - 1, bytes = side.loaded_bytes;
    const auto fill_stages = [&](auto load) {
      pdl_wait();
#pragma unroll 1
      for (int step = work.first_step; step < work.first_step + work.steps; ++step) {
#pragma unroll 1
        for (int part = 0; part < Tile::kParts; ++part) {
          const auto stage = pipeline.wait_to_fill();
          mbarrier_expect_tx(stage.full, bytes);
          load(which == kA ? stage.a : stage.b, stage.full, step, part);
        }
      }
    };
    const Coordinates corner =
        side.operand.coordinates({line, 0, 0, work.batch_inner, work.batch_outer});
    const auto box = [&](int step, int part) {
      return Coordinates{step * kBlockK, line, part, corner.batch_inner, corner.batch_outer};
    };
    // A narrow tile's step is as short as this loop, so operands of one box get loops of their own.
    if (!side.operand.is_k_major || side.half_gap) {
      fill_stages([&](uint32_t to, uint32_t full, int step, int part) {
        if ((step & turn_mask) != turn) return;
        side.operand.load(to, side.lines,
                          {line, step * kBlockK, part, work.batch_inner, work.batch_outer}, full,
                          side.half_gap, blocks);
      });
    } else if (blocks) {
      fill_stages([&](uint32_t to, uint32_t full, int step, int part) {
        if ((step & turn_mask) == turn)
          tma_load_multicast(to, side.operand.map, box(step, part), full, blocks);
      });
    } else {
      fill_stages([&](uint32_t to, uint32_t full, int step, int part) {
        tma_load(to, side.operand.map, box(step, part), full);
      });
    }
  }

  // The layouts are immediates of the instruction. Choosing here, not per kernel, lets them share
  // everything else, which keeps the build short.
  GPUOPS_DEVICE void multiply(const Work& work, Pipeline<Tile>& pipeline, Consumer consumer,
                              Accumulators<Tile>& acc) const {
    // The caller's a is K-major in a fused or swapped product.
    const bool a_is_k_major = Store::kUse == kFusedUse || sides[kA].operand.is_k_major;
    const bool b_is_k_major = kIsSwapped || sides[kB].operand.is_k_major;
    if (a_is_k_major && b_is_k_major) {
      multiply_as<true, true>(work, pipeline, consumer, acc);
    } else if (a_is_k_major) {
      multiply_as<true, false>(work, pipeline, consumer, acc);
    } else if (b_is_k_major) {
      multiply_as<false, true>(work, pipeline, consumer, acc);
    } else {
      multiply_as<false, false>(work, pipeline, consumer, acc);
    }
  }

  GPUOPS_DEVICE OutputTile output_tile(const Work& work) const {
    using T = typename Tile::Result;
    const int32_t length = sides[kB].length;
    OutputTile to{gemm.operand<T>(kC, work.batch_inner, work.batch_outer),
                  gemm.operand<T>(kBias, work.batch_inner, work.batch_outer),
                  work.row,
                  work.column,
                  sides[kA].length,
                  kHasAnyWidth ? smaller(work.column + sides[kB].per_tile, length) : length,
                  c.get(),
                  work.batch_inner,
                  work.batch_outer,
                  partials || gemm.has_accumulator_result(),
                  needs_repair,
                  work.split};
    if (Store::kUse & (kPlainUse | kFloat32Use) && partials) {
      to.c = partial_sums<float>(gemm, partials, work.split, work.entry);
      to.bias.data = nullptr;
    }
    return to;
  }

 private:
  static constexpr bool kHasAnyWidth = Store::kUse & (kPlainUse | kSwappedUse);
  static constexpr int kWidthUnit = width_unit(kIsSwapped);

  template <bool AIsKMajor, bool BIsKMajor>
  GPUOPS_DEVICE void multiply_as(const Work& work, Pipeline<Tile>& pipeline, Consumer consumer,
                                 Accumulators<Tile>& acc) const {
    const MainLoop<Tile, AIsKMajor, BIsKMajor, false> loop{pipeline, consumer};
    if constexpr (kHasAnyWidth) {
      with_width<kWidthUnit, Tile::kColumns>(sides[kB].lines, [&](auto columns) {
        loop.template multiply_halves<decltype(columns)::value>(acc, work.steps);
      });
    } else {
      loop.multiply(acc, work.steps);
    }
  }
};

template <class Tile, template <class> class Store>
std::pair<DenseJob<Tile, Store>, SharedLayout> describe_dense(const DenseLaunch& launch) {
  using Job = DenseJob<Tile, Store>;
  const Sm90Plan& plan = launch.plan;
  const uint32_t clusters_m = plan.tiles_m / plan.cluster_rows,
                 clusters_n = plan.tiles_n / plan.cluster_columns;
  const uint32_t steps = ceil_div(launch.gemm.k, kBlockK);
  Job job{{TileSide::of(launch, plan.is_swapped ? kB : kA, Tile::kRows, plan.cluster_columns,
                        ceil_log2(plan.cluster_rows)),
           TileSide::of(launch, plan.is_swapped ? kA : kB, plan.columns, plan.cluster_rows, 0)},
          {},
          plan.is_swapped ? launch.gemm.transposed() : launch.gemm,
          launch.fusion,
          launch.partials,
          launch.needs_repair,
          uint32_t(ceil_log2(plan.sharers())),
          uint32_t(plan.swizzle),
          clusters_m,
          FastDivider::of(clusters_n),
          FastDivider::of(clusters_m * clusters_n),
          FastDivider::of(plan.splits),
          FastDivider::of(launch.gemm.batch_size[0]),
          static_cast<uint32_t>(clusters_m * clusters_n * plan.splits * launch.gemm.batch()),
          steps,
          ceil_div(steps, static_cast<uint32_t>(plan.splits))};

  const int64_t tiles_each = ceil_div(job.count, plan.blocks / plan.sharers());
  const int64_t fills = tiles_each * job.steps_per_split * Tile::kParts;
  const int at_once = smaller(ceil_div(plan.blocks, blocks_in_wave(plan.cluster(), launch.chip)),
                              Tile::kBlocksAtOnce);
  const Fusion& fusion = launch.fusion;
  const bool is_for_tma =
      plan.splits == 1 && (Job::kIsSwapped ? !fusion.activation.is_gated && !fusion.preactivation
                                           : fusion.activation.is_none());
  SharedLayout layout;
  if constexpr (Job::kIsSwapped) {
    std::tie(layout, job.staging) =
        Job::Store::lay_out(plan.columns, is_for_tma, tiles_each, fills, at_once);
  } else {
    // For a short a, the instruction reads on into what follows it, and the buffers come last.
    const int a_lines = Tile::kIsFloat ? Tile::kRows : job.sides[kA].loaded_bytes / 128;
    layout = SharedLayout::of<Tile>(a_lines, plan.columns, Tile::kBufferBytes, fills, at_once);
  }
  if (is_for_tma)
    job.c = MappedResult::of(launch.gemm, Job::kIsSwapped ? job.staging.tokens : kWarpRows);
  return {job, layout};
}

template <class Tile, template <class> class Store>
void launch_dense(const DenseLaunch& launch) {
  const auto [job, layout] = describe_dense<Tile, Store>(launch);
  launch_persistent<Tile>(job, layout, launch.plan.blocks, launch.plan.cluster(), launch.stream);
}

}  // namespace gpuops::kernels::sm90
