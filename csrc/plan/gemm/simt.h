// How the SIMT kernel cuts a product into square tiles, and K into parts.
#pragma once

#include "plan/chip.h"
#include "plan/gemm/gemm_launch.h"

namespace gpuops {

// Small tiles spread a small product over the chip. Large ones load less for each product.
struct SimtTile {
  int side, step_k;
};
constexpr SimtTile kSimtTiles[] = {{16, 128}, {32, 64}, {64, 16}, {128, 8}};

// The accumulators of a larger tile would not fit the registers.
constexpr int largest_tile_side(int value_bytes) { return value_bytes < 8 ? 128 : 64; }

struct SimtPlan {
  int tile, splits;
  int64_t k_per_split;
  double time;  // in microseconds

  int side() const { return kSimtTiles[tile].side; }
};

SmallVector<SimtPlan, 12> simt_candidates(const GemmLaunch& gemm, const Chip& chip);

SimtPlan plan_simt(const GemmLaunch& gemm, const Chip& chip);

}  // namespace gpuops
