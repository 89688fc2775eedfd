// Which square tile the portable matmul kernel uses.
#pragma once

#include "core/chip.h"
#include "core/gemm_launch.h"

namespace gpuops {

struct TiledPlan {
  int side;             // 16, 32, 64 or 128
  double microseconds;  // roughly, on an H100
};

TiledPlan plan_tiled(const GemmLaunch& gemm, const Chip& chip);

}  // namespace gpuops
