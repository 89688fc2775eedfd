// The vendor's elementary functions.
#pragma once

#include "kernels/common/vendor.h"

#define GPUOPS_MATH GPUOPS_DEVICE

namespace gpuops::kernels {

// For the arithmetic in plan/. In float32 these are the hardware's, good to about 2^-22.
template <class Acc>
struct DeviceMath {
  using Scalar = Acc;

  static GPUOPS_DEVICE Acc exp2(Acc x) {
    if constexpr (sizeof(Acc) == 8) {
      return ::exp2(x);
    } else {
#if defined(__MUSACC__)
      return ::exp2f(x);
#else
      asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
      return x;
#endif
    }
  }

  static GPUOPS_DEVICE Acc reciprocal(Acc x) {
#if defined(__MUSACC__)
    return 1 / x;
#else
    if constexpr (sizeof(Acc) == 8) {
      return 1 / x;
    } else {
      asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
      return x;
    }
#endif
  }

  static GPUOPS_DEVICE float log(float x) { return ::logf(x); }
  static GPUOPS_DEVICE double log(double x) { return ::log(x); }
  static GPUOPS_DEVICE float tanh(float x) { return ::tanhf(x); }
  static GPUOPS_DEVICE double tanh(double x) { return ::tanh(x); }
  static GPUOPS_DEVICE float sqrt(float x) { return ::sqrtf(x); }
  static GPUOPS_DEVICE double sqrt(double x) { return ::sqrt(x); }
  static GPUOPS_DEVICE float abs(float x) { return ::fabsf(x); }
  static GPUOPS_DEVICE double erfc(double x) { return ::erfc(x); }
};

}  // namespace gpuops::kernels
