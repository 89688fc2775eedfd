// The only header through which kernels see a vendor's runtime.
#pragma once

// mcc may define CUDA's macros too, so MUSA is tested first.
#if defined(__MUSACC__)
#include <musa_fp16.h>
#include <musa_runtime.h>
#define GPUOPS_RUNTIME(name) musa##name
// On CUDA, this lets a kernel index an argument without first copying it to local memory.
#undef __grid_constant__
#define __grid_constant__
#define GPUOPS_MOST_TABLE_BYTES kPortableTableBytes
#else
#include <cuda_fp16.h>
#include <cuda_runtime.h>
// fail_stream needs the declaration that NDEBUG hides.
#undef NDEBUG
#include <cassert>
#define GPUOPS_RUNTIME(name) cuda##name
#define GPUOPS_MOST_TABLE_BYTES max_cuda_table_bytes(CUDART_VERSION)
#endif

// A runtime whose compiler is a plain C++ one defines this itself.
#ifndef GPUOPS_START_KERNEL
#define GPUOPS_START_KERNEL(kernel, blocks, threads, stream) kernel<<<blocks, threads, 0, stream>>>
#endif

#include <cstdio>
#include <stdexcept>
#include <string>

#include "base/dtype.h"

#define GPUOPS_DEVICE __device__ __forceinline__

namespace gpuops::kernels {

inline void check_status(GPUOPS_RUNTIME(Error_t) status) {
  if (status == GPUOPS_RUNTIME(Success)) return;
  throw std::runtime_error(std::string("gpuops: a kernel failed to start: ") +
                           GPUOPS_RUNTIME(GetErrorString)(status));
}

inline unsigned checked_blocks(int64_t blocks) {
  if (blocks >= kInt32Bound) throw std::length_error("gpuops: a kernel needs over 2^31 blocks");
  return static_cast<unsigned>(blocks);
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), int64_t blocks, int threads, void* stream,
            const Arguments&... arguments) {
  GPUOPS_START_KERNEL(kernel, checked_blocks(blocks), threads,
                      static_cast<GPUOPS_RUNTIME(Stream_t)>(stream))
  (arguments...);
  check_status(GPUOPS_RUNTIME(GetLastError)());
}

// Ends the kernel, and makes every later operation on the device fail.
GPUOPS_DEVICE void fail_stream() {
#if defined(__CUDA_ARCH__) && !defined(__MUSACC__)
  // PyTorch explains this failure to the user, and unlike a trap it keeps what was printed.
  __assert_fail("indices are in range", "gpuops", 0, "gpuops");
#elif defined(__MUSACC__)
  __trap();  // assertions compile to nothing on MUSA
#endif
}

// The same address, which the compiler must now keep in registers, and cannot work out anew.
GPUOPS_DEVICE const char* opaque(const char* global) {
#if !defined(__MUSACC__)
  asm("" : "+l"(global));
  __builtin_assume(__isGlobal(global));
#endif
  return global;
}

GPUOPS_DEVICE void add_atomically(uint64_t* sum, uint64_t term) {
  auto* const word = reinterpret_cast<unsigned long long*>(sum);
#if defined(__MUSACC__)
  // MUSA has no atomic addition of 64-bit integers.
  for (unsigned long long guess = 0, found;
       (found = atomicCAS(word, guess, guess + term)) != guess;)
    guess = found;
#else
  atomicAdd(word, term);
#endif
}

template <class T>
GPUOPS_DEVICE AccOf<T> widen(T value) {
  if constexpr (std::is_same_v<T, Float16>) {
    return __half2float(__ushort_as_half(value.bits));
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return to_float(value);
  } else {
    return value;
  }
}

template <class T>
GPUOPS_DEVICE T narrow(AccOf<T> value) {
  if constexpr (std::is_same_v<T, Float16>) {
    return {__half_as_ushort(__float2half(value))};
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return to_bfloat16(value);
  } else {
    return value;
  }
}

// Two half-type values in one word, with one instruction where there is one.
template <class T>
GPUOPS_DEVICE uint32_t narrow_pair(float lower, float upper) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800 && !defined(__MUSACC__)
  uint32_t pair;
  if constexpr (std::is_same_v<T, Float16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(upper), "f"(lower));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(upper), "f"(lower));
  }
  return pair;
#else
  return narrow<T>(lower).bits | uint32_t{narrow<T>(upper).bits} << 16;
#endif
}

}  // namespace gpuops::kernels
