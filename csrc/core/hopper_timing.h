// How long a product takes on an H100, in microseconds. The constants are fitted to timings of
// every candidate plan on 600 random shapes; the plan that they rank first is 2% slower than the
// best one.
#pragma once

#include "core/hopper_plan.h"

namespace gpuops {

// The tensor-core kernel and the sum of its splits, without any preparing of operands.
double estimate_time(const GemmLaunch& gemm, const TensorPlan& plan, const Chip& chip);

// Whether a product is so small that the portable kernel ends before operands could be prepared for
// tensor cores, or before the host could hand them to cuBLAS.
bool is_quickest_on_ordinary_cores(const GemmLaunch& gemm, const Chip& chip);

// Whether our kernels are at least level with cuBLAS on products of this class.
bool beats_cublas(const GemmLaunch& gemm, bool allows_tf32, const Chip& chip);

}  // namespace gpuops
