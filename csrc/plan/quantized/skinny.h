// How a skinny product on quantised weights is cut into blocks.
#pragma once

#include "plan/chip.h"
#include "plan/gemm/skinny.h"

namespace gpuops {

// A kernel is built for each. A warp loads its rows once for all its tiles of 16 columns, so more
// rows want more tiles, and those leave registers for fewer warps on an SM.
struct SkinnyShape {
  int row_tiles, tiles, warps;
  int fewest_warps = 4;  // of a block
};

constexpr SkinnyShape kSkinnyShapes[] = {{1, 1, 32, 8}, {1, 2, 24}, {2, 1, 24, 8},
                                         {2, 2, 16},    {2, 3, 16}, {2, 4, 12, 3},
                                         {4, 2, 12},    {4, 4, 8},  {4, 6, 8}};
constexpr int kSkinnyShapeCount = std::size(kSkinnyShapes), kDecodingShape = 1;

struct SkinnyPlan {
  int shape, warps;  // of a block, which has at most its shape's
  double time;       // in microseconds on an H100, without the launch

  int rows() const { return kSkinnyShapes[shape].row_tiles * kSkinnyTileRows; }
};

// For so many rows in all, on `groups` weights.
SkinnyPlan plan_skinny(int64_t rows, int64_t groups, const PackedMatrices& weights,
                       const Chip& chip);

// For so many blocks of kDecodingShape.
int decoding_warps(int64_t blocks, const PackedMatrices& weights, const Chip& chip);

}  // namespace gpuops
