// Which kernel takes a dense product on an sm_90 chip, and whether cuBLAS would be quicker.
#pragma once

#include "plan/gemm/sm90.h"

namespace gpuops {

struct Sm90Choice {
  GemmKernel kernel;
  Offer offer;
  Sm90Plan plan;  // for tensor cores
};

Sm90Choice choose_sm90_kernel(const GemmLaunch& gemm, const Fusion& fusion, bool allows_tf32,
                              const Chip& chip);

constexpr int kMaxGemvRows = 8;

// A product with few columns is a product with few rows, seen from the other side.
inline GemmLaunch for_gemv(const GemmLaunch& gemm) {
  return gemm.n < gemm.m ? gemm.transposed() : gemm;
}

}  // namespace gpuops
