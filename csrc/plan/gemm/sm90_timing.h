// How long a product takes on an sm_90 chip, in microseconds, and so which kernel should take it.
#pragma once

#include "plan/gemm/route.h"
#include "plan/gemm/sm90.h"

namespace gpuops {

// The tensor-core kernel and the sum of its splits, without any preparing of operands.
double estimate_time(const GemmLaunch& gemm, const Sm90Plan& plan, const Chip& chip);

double least_cublas_time(const GemmLaunch& gemm, bool allows_tf32, const Chip& chip);

struct Routing {
  Route route;
  // Whether that kernel is at least level with cuBLAS on products of this class, on the chip
  // that the tuning comes from.
  bool beats_cublas;
};

Routing choose_route(const GemmLaunch& gemm, bool allows_tf32, const Chip& chip);

// Whether `auto` keeps the product. GEMV is bound by memory, whatever the chip's tensor rate.
inline bool is_worth_keeping(const Routing& routing, const Chip& chip) {
  return routing.beats_cublas && (chip.is_measured || routing.route == Route::kGemv);
}

}  // namespace gpuops
