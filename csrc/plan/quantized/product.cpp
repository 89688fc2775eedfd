#include "plan/quantized/product.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "plan/gemm/grouped_launch.h"

namespace gpuops {
namespace {

constexpr int kPackedTiles[] = {kNarrowTile, kWideTile, kSquareTile};
constexpr int kWideTokens = kSm90Tiles[kWideTile].shape.columns,
              kNarrowTokens = kSm90Tiles[kNarrowTile].shape.columns;

// The skinny kernel shares out K, so it is not invariant.
bool takes_skinny(const GemmLaunch& gemm, int64_t weights, const PackedFactor& b,
                  const Chip& chip) {
  return chip.family != GemmFamily::kSimt && is_half(gemm.dtypes[kA]) && !gemm.is_invariant &&
         gemm.m <= kMaxSkinnyRows * weights && suits_skinny(gemm.matrix[kA], b);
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

// The nearest that can run. No tokens means the tile's whole width.
PackedTiling complete(const GemmLaunch& gemm, int tile, int64_t tokens, int64_t splits) {
  const int columns = kSm90Tiles[tile].shape.columns;
  const int64_t steps = steps_per_packed_split(gemm.k, max_splits(gemm, splits));
  return {tile, int(ceil_div(gemm.k, steps * kBlockK)),
          int(round_up(std::min<int64_t>({tokens > 0 ? tokens : columns, columns, gemm.m}),
                       token_unit(columns)))};
}

int64_t tile_count(const GemmLaunch& gemm, const PackedTiling& tiling) {
  return ceil_div(gemm.n, kSm90Tiles[tiling.tile].shape.rows) * ceil_div(gemm.m, tiling.tokens);
}

// In microseconds on an H100. Widening and multiplying share the warps that issue them, so their
// times add up.
double time_of(const GemmLaunch& gemm, const PackedTiling& tiling, bool is_fp8, const Chip& chip) {
  constexpr double kLaunch = 2, kWidening = 0.29, kStepPerToken = 0.0014, kTileEnd = 0.75;
  // Against a tile of two consumers that has its SM to itself.
  constexpr double kThreeConsumers = 1.42, kBesideSecondBlock = 0.88;
  constexpr double kPerMemoryByte = 4.5e-7, kSplitLaunch = 4.5, kPerPartialByte = 4.7e-7;
  const int64_t waves = ceil_div(tile_count(gemm, tiling) * tiling.splits, chip.sm_count);
  const double step = (kWidening + kStepPerToken * tiling.tokens) *
                      (tiling.tile == kSquareTile ? kThreeConsumers : 1);
  const double tile = (steps_per_packed_split(gemm.k, tiling.splits) * step + kTileEnd) *
                      (tiling.tile == kNarrowTile && waves > 1 ? kBesideSecondBlock : 1);
  const double summing = kSplitLaunch + kPerPartialByte * partial_bytes(gemm, tiling.splits);
  return kLaunch + std::max(waves * tile, kPerMemoryByte * gemm.n * gemm.k / (is_fp8 ? 1 : 2)) +
         (tiling.splits > 1) * summing;
}

// Calls visit() with each way to cut the tokens that is worth timing, with K whole.
template <class Visit>
void for_each_tiling(const GemmLaunch& gemm, Visit visit) {
  for (const int tile : kPackedTiles) {
    const int columns = kSm90Tiles[tile].shape.columns;
    const int step = token_unit(kWideTokens);
    for (int most = columns, last = 0; most == columns || most > kNarrowTokens; most -= step) {
      const int64_t tokens = ceil_div(gemm.m, ceil_div(gemm.m, most));
      if (tokens <= kNarrowTokens && tile != kNarrowTile) break;
      const PackedTiling tiling = complete(gemm, tile, tokens, 1);
      if (tiling.tokens != std::exchange(last, tiling.tokens)) visit(tiling);
    }
  }
}

struct TimedPlan {
  PackedPlan plan;
  double time = HUGE_VAL;
};

TimedPlan quickest_launch(const GemmLaunch& gemm, bool is_fp8, const Chip& chip) {
  constexpr int64_t kMaxSplits = 8;
  TimedPlan best{};
  const auto consider = [&](const PackedTiling& tiling) {
    if (const double time = time_of(gemm, tiling, is_fp8, chip); time < best.time)
      best = {{PackedKernel::kTiles, tiling}, time};
  };
  for_each_tiling(gemm, [&](const PackedTiling& whole) {
    consider(whole);
    if (const int64_t filling = chip.sm_count / tile_count(gemm, whole); filling > 1)
      consider(complete(gemm, whole.tile, whole.tokens, smaller(filling, kMaxSplits)));
  });
  return best;
}

// A last wave that leaves SMs idle may do better as a launch of its own.
PackedPlan quickest_plan(const GemmLaunch& gemm, bool is_fp8, const Chip& chip) {
  // It takes the host longer, and an activation is then a pass of its own.
  constexpr double kSecondLaunch = 4;
  constexpr int64_t kMaxWaves = 4;
  TimedPlan best = quickest_launch(gemm, is_fp8, chip);
  if (gemm.is_invariant || gemm.m <= kNarrowTokens) return best.plan;
  for_each_tiling(gemm, [&](const PackedTiling& tiling) {
    const int64_t waves = tile_count(gemm, tiling) / chip.sm_count;
    const int64_t tiles_n = waves * chip.sm_count / ceil_div(gemm.m, tiling.tokens);
    GemmLaunch first = gemm, rest = gemm;
    first.n = tiles_n * kSm90Tiles[tiling.tile].shape.rows / kFp8Block * kFp8Block;
    rest.n -= first.n;
    if (waves > kMaxWaves || first.n == 0 || rest.n <= 0) return;
    const double time = time_of(first, tiling, is_fp8, chip) + kSecondLaunch;
    if (time >= best.time) return;
    const TimedPlan second = quickest_launch(rest, is_fp8, chip);
    if (time + second.time < best.time)
      best = {{PackedKernel::kTiles, tiling, first.n, second.plan.tiling}, time + second.time};
  });
  return best.plan;
}

// One pass with the most rows is quicker than the tiles only on a weight that is not large.
bool is_quicker_skinny(const GemmLaunch& gemm) {
  constexpr int64_t kLargeWeight = 56'000'000;
  return gemm.m <= (gemm.n * gemm.k < kLargeWeight ? kMaxRowTiles : 2) * kSkinnyTileRows;
}

}  // namespace

PackedPlan plan_packed(const GemmLaunch& gemm, const PackedFactor& b, const Chip& chip) {
  const bool tiles = takes_tiles(gemm, b, chip) && suits_tensor_cores(gemm);
  const Tiling& forced = chip.forced.tiling;
  if (tiles && is_forced_to_tiles(chip))
    return {PackedKernel::kTiles, complete(gemm, forced.tile, forced.columns, forced.splits)};
  if (takes_skinny(gemm, 1, b, chip) && (!tiles || is_quicker_skinny(gemm)))
    return {PackedKernel::kSkinny};
  // From here on, a weight is widened so often that expanding it once is quicker.
  constexpr int64_t kManyRows = 6144;
  if (!tiles || gemm.m >= kManyRows) return {};
  return quickest_plan(gemm, b.packed.format == Format::kFp8, chip);
}

PackedPlan plan_packed(const GroupedGemm& job, const PackedFactor& b, const Chip& chip) {
  const GemmLaunch& gemm = job.gemm;
  const int64_t groups = job.groups.count;
  if (!job.has_products() || gemm.m + groups >= kMaxGroupedRows) return {};
  if (!takes_tiles(gemm, b, chip) || !suits_tensor_cores(job))
    return {takes_skinny(gemm, groups, b, chip) ? PackedKernel::kSkinny : PackedKernel::kNone};
  if (is_forced_to_tiles(chip))
    return {PackedKernel::kTiles,
            complete(gemm, chip.forced.tiling.tile, chip.forced.tiling.columns, 1)};
  // Groups are uneven, so they get room for more than their mean.
  const bool is_narrow = 4 * gemm.m <= 3 * kNarrowTokens * groups;
  return {PackedKernel::kTiles, complete(gemm, is_narrow ? kNarrowTile : kWideTile, 0, 1)};
}

}  // namespace gpuops
