// The dtypes that the arithmetic kernels take.
#pragma once

#include <cstring>

#include "base/integer.h"

namespace gpuops {

enum class DType : uint8_t { kFloat16, kBFloat16, kFloat32, kFloat64, kInt32, kInt64 };

constexpr bool is_half(DType dtype) {
  return dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}

constexpr int bytes_of(DType dtype) {
  return is_half(dtype) ? 2 : dtype == DType::kFloat32 || dtype == DType::kInt32 ? 4 : 8;
}

struct Float16 {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

// The type in which values of T are summed.
template <class T>
using AccOf = std::conditional_t<sizeof(T) == 2, float, T>;

// Calls visit(T{}) with the floating-point type that `dtype` names.
template <class Visit>
auto with_float_type(DType dtype, Visit&& visit) {
  if (dtype == DType::kFloat16) return visit(Float16{});
  if (dtype == DType::kBFloat16) return visit(BFloat16{});
  if (dtype == DType::kFloat32) return visit(float{});
  return visit(double{});
}

// Integers are summed unsigned, so that overflow wraps as it does in PyTorch.
template <class Visit>
auto with_summed_type(DType dtype, Visit&& visit) {
  if (dtype == DType::kInt32) return visit(uint32_t{});
  if (dtype == DType::kInt64) return visit(uint64_t{});
  return with_float_type(dtype, visit);
}

template <class To, class From>
GPUOPS_HOST_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof(To));
  return to;
}

// bfloat16 converts by integer operations: the oldest MUSA cards have no instruction for it.
GPUOPS_HOST_DEVICE float to_float(BFloat16 value) {
  return bit_cast<float>(uint32_t{value.bits} << 16);
}

GPUOPS_HOST_DEVICE BFloat16 to_bfloat16(float value) {
  const auto bits = bit_cast<uint32_t>(value);
  const uint32_t nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return {static_cast<uint16_t>(value != value ? 0x7fc0 : nearest_even)};
}

// float16 in software, for processors without a conversion instruction.
inline float to_float(Float16 value) {
  const uint32_t sign = uint32_t{value.bits & 0x8000u} << 16;
  const uint32_t magnitude = value.bits & 0x7fffu;
  if (magnitude < 0x400) return bit_cast<float>(sign | bit_cast<uint32_t>(magnitude * 0x1p-24f));
  const uint32_t rebias = magnitude < 0x7c00 ? 112u << 23 : 224u << 23;
  return bit_cast<float>(sign | ((magnitude << 13) + rebias));
}

inline Float16 to_float16(float value) {
  const uint32_t sign = (bit_cast<uint32_t>(value) >> 16) & 0x8000;
  const uint32_t bits = bit_cast<uint32_t>(value) & 0x7fffffff;
  uint32_t magnitude;
  if (bits >= 143u << 23) {
    magnitude = bits > 0x7f800000 ? 0x7e00 : 0x7c00;
  } else if (bits < 113u << 23) {
    // Adding one half rounds to a multiple of 2^-24, the spacing of subnormal float16.
    magnitude = bit_cast<uint32_t>(bit_cast<float>(bits) + 0.5f) - bit_cast<uint32_t>(0.5f);
  } else {
    magnitude = (bits - (112u << 23) + 0xfff + ((bits >> 13) & 1)) >> 13;
  }
  return {static_cast<uint16_t>(sign | magnitude)};
}

}  // namespace gpuops
