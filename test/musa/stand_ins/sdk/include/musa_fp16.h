// float16, converted by the processor's own instructions.
#pragma once

#include "musa_runtime.h"

struct __half {
  unsigned short bits;
};

__device__ inline __half __ushort_as_half(unsigned short bits) { return {bits}; }
__device__ inline unsigned short __half_as_ushort(__half value) { return value.bits; }

#if defined(__CUDA__)
__device__ float __half2float(__half value);
__device__ __half __float2half(float value);
#else
inline float __half2float(__half value) {
  float result;
  asm("vmovd %1, %0; vcvtph2ps %0, %0" : "=x"(result) : "r"(unsigned{value.bits}));
  return result;
}

inline __half __float2half(float value) {
  unsigned bits;
  asm("vcvtps2ph $0, %1, %1; vmovd %1, %0" : "=r"(bits), "+x"(value));
  return {static_cast<unsigned short>(bits)};
}
#endif
