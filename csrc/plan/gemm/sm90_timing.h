// How long a product takes on an H100, in microseconds. The constants are fitted to timings of
// every candidate plan on 600 random shapes; the plan that they rank first is 2% slower than the
// best one.
#pragma once

#include "plan/gemm/sm90.h"

namespace gpuops {

// The tensor-core kernel and the sum of its splits, without any preparing of operands.
double estimate_time(const GemmLaunch& gemm, const Sm90Plan& plan, const Chip& chip);

enum class Route : uint8_t { kGemv, kTensorCores, kSimt };

struct Routing {
  Route route;
  // Whether that kernel is at least level with cuBLAS on products of this class.
  bool beats_cublas;
};

Routing choose_route(const GemmLaunch& gemm, bool allows_tf32, const Chip& chip);

}  // namespace gpuops
