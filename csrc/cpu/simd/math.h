// Elementary functions of vectors, for the arithmetic that plan/ shares with the GPU.
#pragma once

#include "cpu/simd/vector.h"

#define GPUOPS_MATH GPUOPS_INLINE

namespace gpuops::cpu {
namespace {

template <class Acc>
struct VectorMath {
  using Scalar = Acc;
  using V = Vector<Acc>;

  static GPUOPS_INLINE V exp2(V x) {
    if constexpr (sizeof(Acc) == 8) {
      for (int i = 0; i < kLanes<Acc>; ++i) x[i] = __builtin_exp2(x[i]);
      return x;
    } else {
      // The bounds give the exponents of zero and infinity. NaN passes both.
      x = x < -127.0f ? V{} - 127.0f : x > 128.0f ? V{} + 128.0f : x;
      // Adding this leaves the nearest integer in the low bits.
      constexpr float kRounder = 0x1.8p23f;
      const V shifted = x + kRounder, t = (x - (shifted - kRounder)) * 0.693147181f;
      V series = V{} + 1.0f / 5040;
      for (const float factorial : {720.0f, 120.0f, 24.0f, 6.0f, 2.0f, 1.0f, 1.0f})
        series = series * t + 1 / factorial;
      return series * (V)(((Vector<uint32_t>)shifted + 127) << 23);
    }
  }

  static GPUOPS_INLINE V erfc(V x) {
    for (int i = 0; i < kLanes<Acc>; ++i) x[i] = __builtin_erfc(x[i]);
    return x;
  }

  static GPUOPS_INLINE V tanh(V x) {
    if constexpr (sizeof(Acc) == 8) {
      for (int i = 0; i < kLanes<Acc>; ++i) x[i] = __builtin_tanh(x[i]);
      return x;
    } else {
      // Near zero the quotient would cancel, so there it is Taylor's series.
      const V square = x * x, quotient = 1.0f - 2.0f / (exp2(x * float(2 * kLog2E)) + 1.0f);
      V series = V{} + 62.0f / 2835;
      for (const float term : {-17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f})
        series = series * square + term;
      return square < 0.0625f ? x * series : quotient;
    }
  }

  static GPUOPS_INLINE V sqrt(V x) {
    // The builtin may set errno, which keeps compilers from vectorising it.
#if GPUOPS_VECTOR_BYTES == 64
    if constexpr (sizeof(Acc) == 4) return _mm512_maskz_sqrt_ps(0xffff, x);
#elif GPUOPS_VECTOR_BYTES == 32
    if constexpr (sizeof(Acc) == 4) return _mm256_sqrt_ps(x);
#endif
    for (int i = 0; i < kLanes<Acc>; ++i) x[i] = __builtin_sqrt(x[i]);
    return x;
  }

  static GPUOPS_INLINE V reciprocal(V x) { return Acc{1} / x; }
  static GPUOPS_INLINE V abs(V x) { return x < V{} ? -x : x; }
};

}  // namespace
}  // namespace gpuops::cpu
