// The tiles of a dense or grouped product with a quantised weight. The operands are swapped, so
// that the weight is the one which wgmma takes from registers. One warp loads each.
#pragma once

#include "kernels/gemm/sm90/tensor_map.cuh"
#include "kernels/quantized/sm90/handover.cuh"
#include "kernels/quantized/sm90/widening_loop.cuh"
#include "plan/quantized/stream_k.h"

namespace gpuops::kernels::sm90 {

template <class Tile>
struct PackedJob {
  using Store = TwinStore<Tile>;
  static constexpr int kProducerRegisters = 32, kUnit = token_unit(Tile::kColumns);
  static constexpr int kTileTwins = Tile::kRows / 2;
  static constexpr bool kKnowsItsTiles = true;

  MappedOperand tokens, values;
  GemmLaunch gemm;
  Fusion fusion;
  Twins twins;
  PackedWeights weights;
  GroupTable table;  // with only the size of a part, for a dense product
  StreamK stream_k;  // with only the turns, unless blocks share tiles
  Handover<Tile> handover;
  FastDivider tiles_n;
  uint32_t swizzle, steps_per_stage, token_box_bytes, value_bytes, k_per_scale_sector;
  SharedLayout value_layout;

  struct Work {
    int32_t group, token, tokens, twin, first_step, steps, givers;
  };

  GPUOPS_DEVICE uint32_t sharer_bits() const { return 0; }
  GPUOPS_DEVICE uint32_t producer_arrivals() const { return 1; }
  GPUOPS_DEVICE bool is_producer(int warp) const { return warp < 2; }

  GPUOPS_DEVICE uint32_t work_count() const {
    if (handover.sums) return stream_k.rounds(blockIdx.x) * gridDim.x;
    if (!table.starts) return table.max_parts * tiles_n.divisor;
    pdl_wait();  // the kernel ahead writes the table
    return table.parts() * tiles_n.divisor;
  }

  GPUOPS_DEVICE void prefetch() const {
    prefetch_tensormap(tokens.map);
    prefetch_tensormap(values.map);
  }

  // A group's tokens are shared evenly among its parts.
  GPUOPS_DEVICE Work work(uint32_t i) const {
    const TilePiece piece = handover.sums ? stream_k.piece(blockIdx.x, stream_k.blocks.divide(i))
                                          : TilePiece{i, 0, stream_k.turns.divisor, 0};
    const GroupPart group =
        table.starts ? table.group(table.find(&GroupStart::part, tiles_n.divide(piece.tile)))
                     : GroupPart{0, 0, uint32_t(gemm.m), 0, table.max_parts};
    const TilePlace place = swizzled_raster(piece.tile - group.first_part * tiles_n.divisor,
                                            group.parts, tiles_n, swizzle);
    const uint32_t each = round_up(ceil_div(group.end_row - group.first_row, group.parts), kUnit);
    const uint32_t token = group.first_row + place.m * each;
    return {int32_t(group.group),
            int32_t(token),
            int32_t(smaller(each, group.end_row - token)),
            smaller(int32_t(place.n * kTileTwins), larger(twins.count - kTileTwins, 0)),
            int32_t(2 * piece.first_turn),
            int32_t(2 * piece.turns),
            piece.givers};
  }

  GPUOPS_DEVICE void produce(const Work& work, PackedPipeline<Tile>& pipeline, int warp) const {
    if (warp == 1) return load_values(work, pipeline.weights);
    pdl_wait();
    if (elect_sync()) load_tokens(work, pipeline);
    __syncwarp();
    if (work.givers > 0) handover.load(pipeline, work.givers);
  }

  GPUOPS_DEVICE void multiply(const Work& work, PackedPipeline<Tile>& pipeline, Consumer,
                              Accumulators<Tile>& acc) const {
    const int twin = work.twin + Twins::own(), tokens = __shfl_sync(~0u, work.tokens, 0);
    const char *const first = weights.scales_of(work.group, twins.column(twin, 0)),
                      *const second = weights.scales_of(work.group, twins.column(twin, 1));
    // Left to itself, nvcc makes calls of such long lambdas, which serialises the products.
    sm80::with_codec<typename Tile::Half>(weights.packed, [&](auto codec) __attribute__((
                                                              always_inline)) {
      using Codec = decltype(codec);
      CodeStream<Tile, Codec> codes(pipeline.weights,
                                    {weights, first, second, uint32_t(work.first_step * kBlockK)});
      codes.start_turn(0, work.steps / 2), codes.load(0);
      with_width<kUnit, Tile::kColumns>(tokens, [&](auto columns) __attribute__((always_inline)) {
        multiply_widening<decltype(columns)::value>(acc[0], pipeline, codes, work.steps / 2);
      });
    });
    if (work.givers == kGives) return handover.give(acc[0], tokens);
    handover.take(acc[0], tokens, pipeline, work.givers);
  }

  // The last tile starts early, and leaves the twins that it repeats to its neighbour: stream-K
  // may sum the two in different orders.
  GPUOPS_DEVICE OutputTile output_tile(const Work& work) const {
    const bool is_repeated = work.twin + Twins::own() < round_up(work.twin, kTileTwins);
    return {gemm.matrix[kC],
            gemm.matrix[kBias].data ? gemm.operand<typename Tile::Result>(kBias, work.group, 0)
                                    : Matrix{},
            work.twin,
            work.token,
            work.givers == kGives || is_repeated ? 0 : twins.count,
            work.token + work.tokens,
            nullptr,
            0,
            0,
            gemm.has_accumulator_result()};
  }

 private:
  GPUOPS_DEVICE Coordinates value_box(const Work& work, int step, int which) const {
    const int values_per_step = steps_per_stage == 2 ? kBlockK / 2 : kBlockK / 4;
    return values.coordinates(
        {work.twin, (work.first_step + step) * values_per_step, which, work.group, 0});
  }

  // Consumers load scales too late to wait for memory.
  GPUOPS_DEVICE void prefetch_scales(const Work& work) const {
    const uint32_t end = smaller(uint32_t(work.first_step + work.steps) * kBlockK, gemm.k);
#pragma unroll 1
    for (int row = lane(); row < Tile::kRows; row += kWarp) {
      const char* const scales =
          weights.scales_of(work.group, twins.column(work.twin + row / 2, row % 2));
#pragma unroll 1
      for (uint32_t k = work.first_step * kBlockK; k < end; k += k_per_scale_sector)
        prefetch_to_l2(scales + weights.scale_offset(k));
    }
  }

  // Tokens of the next group may come along, and feed sums that are never written.
  GPUOPS_DEVICE void load_tokens(const Work& work, Pipeline<Tile>& pipeline) const {
    const int boxes = ceil_div(work.tokens, kUnit);
#pragma unroll 1
    for (int step = work.first_step; step < work.first_step + work.steps; ++step) {
      const auto stage = pipeline.wait_to_fill();
      mbarrier_expect_tx(stage.full, boxes * token_box_bytes);
#pragma unroll 1
      for (int box = 0; box < boxes; ++box)
        tma_load(stage.b + box * kUnit * 128, tokens.map,
                 {step * kBlockK, work.token + box * kUnit}, stage.full);
    }
  }

  GPUOPS_DEVICE void load_values(const Work& work, Pipeline<Tile>& pipeline) const {
    // L2 may fetch the first stage while the kernel ahead still runs.
    if (elect_sync())
      for (int which = 0; which < 2; ++which) tma_prefetch(values.map, value_box(work, 0, which));
    pdl_wait();
#pragma unroll 1
    for (int step = 0; step < work.steps; step += steps_per_stage) {
      const auto stage = pipeline.wait_to_fill();
      if (elect_sync()) {
        mbarrier_expect_tx(stage.full, value_bytes);
        for (int which = 0; which < 2; ++which)
          tma_load(stage.a + which * kTileTwins * 128, values.map, value_box(work, step, which),
                   stage.full);
      }
      if (step == 0) prefetch_scales(work);
      __syncwarp();
    }
  }
};

template <class Tile>
GPUOPS_DEVICE PackedPipeline<Tile> pipeline_of(const PackedJob<Tile>& job, char* shared,
                                               const SharedLayout& layout) {
  return {{shared, layout, 1}, {shared + layout.buffers_at, job.value_layout, 1}};
}

// The values as TMA sees them: 16-bit words, whose two parts are the twins.
inline Operand twin_operand(const PackedMatrices& packed, const Twins& twins, int64_t matrices) {
  const int64_t pitch = packed.value_strides[1] / 2;
  return {const_cast<char*>(packed.values),
          twins.count,
          packed.columns / (packed.format == Format::kFp8 ? 2 : 4),
          true,
          pitch * twins.step,
          pitch * twins.gap,
          {matrices, 1},
          {packed.value_strides[0] / 2, 0}};
}

template <class Tile>
void launch_packed(const PackedLaunch& launch) {
  constexpr int kSectorBytes = 32;
  constexpr int kTileTwins = PackedJob<Tile>::kTileTwins;
  constexpr uint32_t kValueStages = 3, kValueStageBytes = Tile::kRows * 128;
  const GemmLaunch& gemm = launch.gemm;
  const PackedMatrices& packed = launch.weights;
  const PackedTiling& tiling = launch.tiling;
  const Twins twins = Twins::of(gemm.n, launch.fusion.activation);
  GroupTable table = launch.table;
  if (!table.starts) table.max_parts = ceil_div(gemm.m, tiling.tokens);
  const int64_t tiles_n = ceil_div(twins.count, kTileTwins), tiles = table.max_parts * tiles_n;
  const int64_t blocks = tiling.sharing_blocks
                             ? tiling.sharing_blocks
                             : smaller(tiles, Tile::kBlocksAtOnce * launch.chip.sm_count);
  const int token_box = smaller(gemm.m, PackedJob<Tile>::kUnit);
  const int value_box = smaller(twins.count, kTileTwins);
  const int64_t scales_per_sector = larger(kSectorBytes / larger(packed.scale_strides[2], 1), 1);
  // With room for two, blocks that start early may land on one SM while another idles.
  const int at_once =
      tiling.sharing_blocks ? ceil_div(blocks, launch.chip.sm_count) : Tile::kBlocksAtOnce;
  const auto layout = SharedLayout::of<Tile>(
      0, tiling.tokens, SharedLayout::kStagesAt + kValueStages * kValueStageBytes, kInt32Bound,
      at_once);
  const PackedJob<Tile> job{
      MappedOperand::of(launch.a, token_box),
      MappedOperand::of(twin_operand(packed, twins, gemm.batch_size[0]), value_box, true),
      gemm,
      launch.fusion,
      twins,
      PackedWeights::of(packed),
      table,
      StreamK::of(tiles, ceil_div(gemm.k, kTurnK), blocks),
      {launch.handover, layout.stage_bytes},
      FastDivider::of(tiles_n),
      uint32_t(raster_swizzle(launch.chip) / 2),
      packed.format == Format::kFp8 ? 2u : 4u,
      uint32_t(token_box * 128),
      uint32_t(2 * value_box * 128),
      uint32_t(smaller(packed.block_columns * scales_per_sector, gemm.k)),
      {kValueStages, kValueStageBytes, kValueStageBytes}};
  launch_persistent<Tile>(job, layout, blocks, 1, launch.stream);
}

template <class T>
void multiply_packed(const PackedLaunch& launch) {
  with_tile<kPackedUse>(launch.tiling.tile,
                        [&](auto tile) { launch_packed<Tile<T, tile>>(launch); });
}

}  // namespace gpuops::kernels::sm90
