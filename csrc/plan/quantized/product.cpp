#include "plan/quantized/product.h"

#include <cmath>

#include "plan/gemm/grouped_launch.h"

namespace gpuops {
namespace {

static_assert(kSm90Tiles[kWideTile].uses & kSm90Tiles[kNarrowTile].uses & kPackedUse);
constexpr int kWideTokens = kSm90Tiles[kWideTile].shape.columns,
              kNarrowTokens = kSm90Tiles[kNarrowTile].shape.columns;
constexpr int kTileRows = kSm90Tiles[kWideTile].shape.rows;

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
  const int tile = chip.forced.tiling.tile;
  return chip.forced.kernel == GemmKernel::kTensorCores &&
         (tile == kWideTile || tile == kNarrowTile);
}

// The nearest that can run. No tokens means the tile's whole width.
PackedTiling complete(const GemmLaunch& gemm, int tile, int64_t tokens, int64_t splits) {
  const int columns = kSm90Tiles[tile].shape.columns;
  const int64_t steps = steps_per_packed_split(gemm.k, max_splits(gemm, splits));
  return {tile, int(ceil_div(gemm.k, steps * kBlockK)),
          int(round_up(std::min<int64_t>({tokens > 0 ? tokens : columns, columns, gemm.m}),
                       token_unit(columns)))};
}

// In microseconds on an H100, without the launch. Widening and multiplying share the warps that
// issue them, so their times add up.
double time_of(const GemmLaunch& gemm, const PackedTiling& tiling, bool is_fp8, const Chip& chip) {
  constexpr double kWidening = 0.27, kStepPerToken = 0.0015, kFp8Step = 1.2, kTileEnd = 1.5;
  constexpr double kPairedTile = 0.87;  // the share of its time that it takes beside a second block
  constexpr double kPerMemoryByte = 3.6e-7, kSplitLaunch = 1.5, kPerPartialByte = 4e-7;
  const int64_t waves = ceil_div(
      ceil_div(gemm.n, kTileRows) * ceil_div(gemm.m, tiling.tokens) * tiling.splits, chip.sm_count);
  const double step = (kWidening + kStepPerToken * tiling.tokens) * (is_fp8 ? kFp8Step : 1);
  const double tile = (steps_per_packed_split(gemm.k, tiling.splits) * step + kTileEnd) *
                      (tiling.tile == kNarrowTile && waves > 1 ? kPairedTile : 1);
  const double summing = kSplitLaunch + kPerPartialByte * partial_bytes(gemm, tiling.splits);
  return std::max(waves * tile, kPerMemoryByte * gemm.n * gemm.k / (is_fp8 ? 1 : 2)) +
         (tiling.splits > 1) * summing;
}

PackedTiling quickest_tiling(const GemmLaunch& gemm, bool is_fp8, const Chip& chip) {
  constexpr int64_t kMaxSplits = 8;
  PackedTiling best{};
  double least = HUGE_VAL;
  for (int most = kNarrowTokens; most <= kWideTokens; most += token_unit(kWideTokens)) {
    const int64_t parts = ceil_div(gemm.m, most), tokens = ceil_div(gemm.m, parts);
    const int64_t filling = chip.sm_count / (parts * ceil_div(gemm.n, kTileRows));
    for (const int64_t splits : {int64_t{1}, smaller(filling, kMaxSplits)}) {
      const PackedTiling tiling =
          complete(gemm, tokens > kNarrowTokens ? kWideTile : kNarrowTile, tokens, splits);
      if (const double time = time_of(gemm, tiling, is_fp8, chip); time < least)
        best = tiling, least = time;
    }
    if (parts == 1) break;
  }
  return best;
}

}  // namespace

PackedPlan plan_packed(const GemmLaunch& gemm, const PackedFactor& b, const Chip& chip) {
  const bool tiles = takes_tiles(gemm, b, chip) && suits_tensor_cores(gemm);
  const Tiling& forced = chip.forced.tiling;
  if (tiles && is_forced_to_tiles(chip))
    return {PackedKernel::kTiles, complete(gemm, forced.tile, forced.columns, forced.splits)};
  if (takes_skinny(gemm, 1, b, chip) && (!tiles || gemm.m <= 2 * kSkinnyTileRows))
    return {PackedKernel::kSkinny};
  // From here on, fp8 is widened so often that expanding it once is quicker.
  constexpr int64_t kManyFp8Rows = 3072;
  const bool is_fp8 = b.packed.format == Format::kFp8;
  if (!tiles || (is_fp8 && gemm.m >= kManyFp8Rows)) return {};
  return {PackedKernel::kTiles, quickest_tiling(gemm, is_fp8, chip)};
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
