// Which GPU kernel reads a quantised weight in place, and how Hopper's cuts the product.
#pragma once

#include "plan/gemm/skinny.h"
#include "plan/gemm/sm90_tiles.h"
#include "plan/gemm/tensor_cores.h"
#include "plan/quantized/skinny.h"

namespace gpuops {

// A tile's rows are rows of the weight, and its columns are tokens: rows of a.
struct PackedTiling {
  int tile;
  int tokens;          // the most that one tile takes
  int sharing_blocks;  // unless 0, so many blocks share out the last tiles along K
};

// A tile is multiplied at the next multiple of this width.
constexpr int token_unit(int tile_columns) { return tile_columns <= 64 ? 16 : 32; }

// The kernel's loop takes two steps in a turn.
constexpr int kTurnK = 2 * kBlockK;

enum class PackedKernel : uint8_t { kNone, kSkinny, kTiles };

struct PackedPlan {
  PackedKernel kernel;
  PackedTiling tiling;
  SkinnyPlan skinny;
};

PackedPlan plan_packed(const GemmLaunch& gemm, const PackedFactor& b, const Chip& chip);
PackedPlan plan_packed(const GroupedGemm& job, const PackedFactor& b, const Chip& chip);

}  // namespace gpuops
