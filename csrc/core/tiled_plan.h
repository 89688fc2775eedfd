// Which square tile the portable matmul kernel uses.
#pragma once

#include "core/chip.h"
#include "core/gemm_launch.h"

namespace gpuops {

// 16, 32, 64 or 128.
int choose_tile_side(const GemmLaunch& gemm, const Chip& chip);

}  // namespace gpuops
