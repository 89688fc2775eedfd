// The dtypes that the arithmetic kernels take.
#pragma once

#include <cstring>
#include <stdexcept>

#include "base/integer.h"

namespace gpuops {

enum class DType : uint8_t { kFloat16, kBFloat16, kFloat32, kFloat64, kInt32, kInt64 };

constexpr bool is_half(DType dtype) {
  return dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}

constexpr int bytes_of(DType dtype) {
  switch (dtype) {
    case DType::kFloat16:
    case DType::kBFloat16:
      return 2;
    case DType::kFloat32:
    case DType::kInt32:
      return 4;
    case DType::kFloat64:
    case DType::kInt64:
      return 8;
  }
  return 0;
}

// The dtype in which values are summed.
constexpr DType accumulator_of(DType dtype) { return is_half(dtype) ? DType::kFloat32 : dtype; }

constexpr double kLog2E = 1.4426950408889634;

struct Float16 {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

// The type in which values of T are summed.
template <class T>
using AccOf = std::conditional_t<sizeof(T) == 2, float, T>;

template <class T>
constexpr DType kDTypeOf = std::is_same_v<T, Float16>    ? DType::kFloat16
                           : std::is_same_v<T, BFloat16> ? DType::kBFloat16
                           : std::is_integral_v<T> ? sizeof(T) == 4 ? DType::kInt32 : DType::kInt64
                           : sizeof(T) == 4        ? DType::kFloat32
                                                   : DType::kFloat64;

// Calls visit(T{}) with the one of the listed types that `dtype` names.
template <class T, class... Others, class Visit>
auto with_type(DType dtype, Visit&& visit) {
  if (dtype == kDTypeOf<T>) return visit(T{});
  if constexpr (sizeof...(Others) > 0) {
    return with_type<Others...>(dtype, visit);
  } else {
    throw std::logic_error("gpuops: a kernel was given a dtype that it does not take");
  }
}

template <class Visit>
auto with_float_type(DType dtype, Visit&& visit) {
  return with_type<Float16, BFloat16, float, double>(dtype, visit);
}

// Integers are summed unsigned, so that overflow wraps as it does in PyTorch.
template <class Visit>
auto with_summed_type(DType dtype, Visit&& visit) {
  return with_type<Float16, BFloat16, float, double, uint32_t, uint64_t>(dtype, visit);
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
