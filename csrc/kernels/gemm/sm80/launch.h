// The mma.sync kernel as host code sees it.
#pragma once

#include "kernels/launch.h"
#include "plan/gemm/sm80.h"

namespace gpuops::kernels::sm80 {

// A dense product has no table. A grouped one has no splits, and its rows are contiguous.
struct Product {
  GroupedGemm job;
  Operand a, b;
  Fusion fusion;
  Sm80Plan plan;
  GroupTable table;
  char* partials;  // of the splits
};

void multiply(const Product& product, const Chip& chip, Stream stream);

}  // namespace gpuops::kernels::sm80
