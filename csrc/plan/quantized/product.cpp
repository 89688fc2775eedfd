#include "plan/quantized/product.h"

#include <algorithm>
#include <cmath>

#include "plan/gemm/grouped_launch.h"
#include "plan/quantized/stream_k.h"

namespace gpuops {
namespace {

constexpr int kPackedTiles[] = {kNarrowTile, kWideTile, kSquareTile};
constexpr int kNarrowTokens = kSm90Tiles[kNarrowTile].shape.columns;

// The skinny kernel shares out K, so it is not invariant.
bool takes_skinny(const GemmLaunch& gemm, int64_t most_rows, const PackedFactor& b,
                  const Chip& chip) {
  return chip.family != GemmFamily::kSimt && is_half(gemm.dtypes[kA]) && !gemm.is_invariant &&
         gemm.m <= most_rows && suits_skinny(gemm.matrix[kA], b);
}

PackedPlan skinny_plan(const GemmLaunch& gemm, int64_t groups, const PackedFactor& b,
                       const Chip& chip) {
  return {PackedKernel::kSkinny, {}, plan_skinny(gemm.m, groups, b.packed, chip)};
}

// Rows of the weight are taken in pairs.
bool takes_tiles(const GemmLaunch& gemm, const PackedFactor& b, const Chip& chip) {
  return chip.family == GemmFamily::kSm90 && is_half(gemm.dtypes[kA]) && gemm.n % 2 == 0 &&
         has_aligned_values(b) && b.packed.value_strides[1] > 0 &&
         gemm.matrix[kBias].row_stride == 0 && chip.forced.kernel != GemmKernel::kGemv;
}

bool is_forced_to_tiles(const Chip& chip) {
  return chip.forced.kernel == GemmKernel::kTensorCores &&
         std::count(kPackedTiles, std::end(kPackedTiles), chip.forced.tiling.tile);
}

// No tokens means the tile's whole width.
PackedTiling whole_tiles(const GemmLaunch& gemm, int tile, int64_t tokens) {
  const int columns = kSm90Tiles[tile].shape.columns;
  return {tile, int(round_up(std::min<int64_t>({tokens > 0 ? tokens : columns, columns, gemm.m}),
                             token_unit(columns)))};
}

int64_t tile_count(const GemmLaunch& gemm, const PackedTiling& tiling) {
  return ceil_div(gemm.n, kSm90Tiles[tiling.tile].shape.rows) * ceil_div(gemm.m, tiling.tokens);
}

// Among so many blocks, or the nearest that can run.
PackedTiling shared(const GemmLaunch& gemm, PackedTiling tiling, int64_t blocks, const Chip& chip) {
  const int64_t tiles = tile_count(gemm, tiling), turns = ceil_div(gemm.k, kTurnK);
  blocks = std::min<int64_t>(
      {blocks, tiles * turns, kSm90Tiles[tiling.tile].blocks_at_once() * chip.sm_count});
  if (!gemm.is_invariant && StreamK::fits_32_bits(turns, blocks) && tiles % blocks != 0)
    tiling.sharing_blocks = int(blocks);
  return tiling;
}

// In microseconds on an H100, without the launch. Widening and multiplying share the warps that
// issue them, so their times add up.
double time_of(const GemmLaunch& gemm, const PackedTiling& tiling, const Chip& chip) {
  constexpr double kWidening = 0.5, kTurnPerToken = 0.0034, kPiece = 0.9, kStorePerSum = 2.5e-5;
  // Against a tile of two consumers that has its SM to itself.
  constexpr double kThreeConsumers = 1.4, kBesideSecondBlock = 0.9;
  constexpr double kHandover = 3.3, kTakingPerSum = 3.3e-5;
  const int64_t tiles = tile_count(gemm, tiling), turns = ceil_div(gemm.k, kTurnK);
  const int64_t blocks = tiling.sharing_blocks ? tiling.sharing_blocks : tiles;
  const int64_t pieces = ceil_div(tiles, blocks) + (blocks % tiles != 0);
  const int64_t on_sm = ceil_div(blocks, chip.sm_count);
  const double sums = kSm90Tiles[tiling.tile].shape.rows * tiling.tokens;
  const double turn = (kWidening + kTurnPerToken * tiling.tokens) *
                      (tiling.tile == kSquareTile ? kThreeConsumers : 1);
  const double block =
      ceil_div(tiles * turns, blocks) * turn + pieces * (kPiece + kStorePerSum * sums);
  const double handover = kHandover + kTakingPerSum * sums * (ceil_div(blocks, tiles) - 1);
  return on_sm * block * (tiling.tile == kNarrowTile && on_sm > 1 ? kBesideSecondBlock : 1) +
         (tiling.sharing_blocks ? handover : 0);
}

PackedTiling quickest_tiling(const GemmLaunch& gemm, const Chip& chip) {
  PackedTiling best{};
  double least = HUGE_VAL;
  const auto consider = [&](const PackedTiling& tiling) {
    if (const double time = time_of(gemm, tiling, chip); time < least) best = tiling, least = time;
  };
  for (const int tile : kPackedTiles) {
    const int columns = kSm90Tiles[tile].shape.columns;
    for (int most = columns; most > columns / 4; most -= token_unit(columns)) {
      const PackedTiling whole = whole_tiles(gemm, tile, ceil_div(gemm.m, ceil_div(gemm.m, most)));
      most = whole.tokens;
      consider(whole);
      consider(shared(gemm, whole, chip.sm_count, chip));
      const int64_t tiles = tile_count(gemm, whole);
      for (int64_t splits = chip.sm_count / tiles; splits > 1; splits /= 2)
        consider(shared(gemm, whole, tiles * splits, chip));
    }
  }
  return best;
}

// Tiles widen a weight again for each part of the rows. A small one is expanded within L2.
bool is_quicker_expanded(const GemmLaunch& gemm) {
  constexpr int64_t kSmallWeight = 9'000'000;
  return gemm.m >= (gemm.n * gemm.k < kSmallWeight ? 1024 : 6144);
}

}  // namespace

PackedPlan plan_packed(const GemmLaunch& gemm, const PackedFactor& b, const Chip& chip) {
  const bool tiles = takes_tiles(gemm, b, chip) && suits_tensor_cores(gemm);
  const Tiling& forced = chip.forced.tiling;
  if (tiles && is_forced_to_tiles(chip)) {
    const PackedTiling whole = whole_tiles(gemm, forced.tile, forced.columns);
    const int64_t blocks = tile_count(gemm, whole) * forced.splits;
    return {PackedKernel::kTiles, forced.splits > 1 ? shared(gemm, whole, blocks, chip) : whole};
  }
  if (takes_skinny(gemm, tiles ? 2 * kSkinnyTileRows : kMaxSkinnyRows, b, chip))
    return skinny_plan(gemm, 1, b, chip);
  if (!tiles || is_quicker_expanded(gemm)) return {};
  // The skinny kernel starts sooner, and may win on a weight with few tiles.
  constexpr int64_t kMaxRivalRows = 192;
  constexpr double kLaterStart = 0.5;
  const PackedTiling tiling = quickest_tiling(gemm, chip);
  if (takes_skinny(gemm, kMaxRivalRows, b, chip)) {
    const PackedPlan plan = skinny_plan(gemm, 1, b, chip);
    if (plan.skinny.time < time_of(gemm, tiling, chip) + kLaterStart) return plan;
  }
  return {PackedKernel::kTiles, tiling};
}

PackedPlan plan_packed(const GroupedGemm& job, const PackedFactor& b, const Chip& chip) {
  const GemmLaunch& gemm = job.gemm;
  const int64_t groups = job.groups.count;
  if (!job.has_products() || gemm.m + groups >= kMaxGroupedRows) return {};
  if (!takes_tiles(gemm, b, chip) || !suits_tensor_cores(job)) {
    return takes_skinny(gemm, kMaxSkinnyRows * groups, b, chip) ? skinny_plan(gemm, groups, b, chip)
                                                                : PackedPlan{};
  }
  if (is_forced_to_tiles(chip))
    return {PackedKernel::kTiles,
            whole_tiles(gemm, chip.forced.tiling.tile, chip.forced.tiling.columns)};
  // Groups are uneven, so they get room for more than their mean.
  const bool is_narrow = 4 * gemm.m <= 3 * kNarrowTokens * groups;
  return {PackedKernel::kTiles, whole_tiles(gemm, is_narrow ? kNarrowTile : kWideTile, 0)};
}

}  // namespace gpuops
