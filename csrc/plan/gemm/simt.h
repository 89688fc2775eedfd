// How the portable matmul kernel cuts a product into square tiles, and K into parts.
#pragma once

#include "plan/chip.h"
#include "plan/gemm/gemm_launch.h"

namespace gpuops {

// The sums of a larger tile would not fit the registers.
constexpr int largest_tile_side(int value_bytes) { return value_bytes < 8 ? 128 : 64; }

struct SimtPlan {
  int side;  // 16, 32, 64 or 128
  int splits;
  int64_t k_per_split;
  double time;  // in microseconds, on an H100
};

SimtPlan plan_simt(const GemmLaunch& gemm, const Chip& chip);

}  // namespace gpuops
