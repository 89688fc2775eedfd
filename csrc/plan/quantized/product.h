// Which GPU kernel reads a quantised weight in place, and how Hopper's cuts the product.
#pragma once

#include "plan/gemm/skinny.h"
#include "plan/gemm/sm90_tiles.h"
#include "plan/gemm/tensor_cores.h"

namespace gpuops {

// A tile's rows are rows of the weight, and its columns are tokens: rows of a.
struct PackedTiling {
  int tile, splits;
  int tokens;  // the most that one tile takes
};

// A tile is multiplied at the next multiple of this width.
constexpr int token_unit(int tile_columns) { return tile_columns <= 64 ? 16 : 32; }

// A stage of weights is 128 bytes of each row, which is at most so many steps of K. A split is a
// multiple of that.
constexpr int kStepsPerPackedStage = 4;

constexpr int64_t steps_per_packed_split(int64_t k, int64_t splits) {
  return round_up(ceil_div(ceil_div(k, kBlockK), splits), kStepsPerPackedStage);
}

enum class PackedKernel : uint8_t { kNone, kSkinny, kTiles };

struct PackedPlan {
  PackedKernel kernel;
  PackedTiling tiling;
  // Unless 0, the first launch takes so many rows of the weight, whose tiles fill its waves. A
  // second takes the rest, cut in its own way.
  int64_t first_rows;
  PackedTiling rest;
};

PackedPlan plan_packed(const GemmLaunch& gemm, const PackedFactor& b, const Chip& chip);
PackedPlan plan_packed(const GroupedGemm& job, const PackedFactor& b, const Chip& chip);

}  // namespace gpuops
