// Values as integers, whose sum is the same in any order. All terms of one sum share a scale, which
// comes from the largest of them.
#pragma once

#include "base/word.h"
#include "kernels/common/vendor.h"
#include "plan/reduce/scatter_launch.h"

namespace gpuops::kernels {

// The high word of a double without its sign. It orders magnitudes, with NaN above infinity.
constexpr uint32_t kInfiniteMagnitude = 0x7ff00000;

GPUOPS_DEVICE uint32_t magnitude_of(double value) {
  return value != value ? kInfiniteMagnitude + 1
                        : static_cast<uint32_t>(bit_cast<uint64_t>(value) >> 32) & 0x7fffffff;
}

template <class T>
struct FixedPoint {
  static constexpr int kLimbs = limbs_of(sizeof(T), std::is_integral_v<T>);
  using Limbs = Pack<uint64_t, kLimbs>;

  uint32_t largest;  // magnitude
  int limb_bits;

  GPUOPS_DEVICE Limbs term_of(T value) const {
    Limbs term = {};
    if constexpr (std::is_integral_v<T>) {
      term.at[0] = value;
    } else if (largest >= kInfiniteMagnitude) {
      // Finite terms no longer matter, and each half of the word counts one sign of infinity.
      const double wide = widen(value);
      if (magnitude_of(wide) == kInfiniteMagnitude) term.at[0] = uint64_t{1} << (wide < 0 ? 32 : 0);
    } else {
      double rest = scaled(widen(value), shift());
#pragma unroll
      for (uint64_t& limb : term.at) {
        const auto nearest = static_cast<int64_t>(rest + (rest < 0 ? -0.5 : 0.5));
        limb = nearest;
        rest = (rest - nearest) * power_of_two(limb_bits);
      }
    }
    return term;
  }

  GPUOPS_DEVICE T value_of(const Limbs& sum) const {
    if constexpr (std::is_integral_v<T>) {
      return static_cast<T>(sum.at[0]);
    } else {
      double value = static_cast<int64_t>(sum.at[0]);
      if (kLimbs > 1) value += static_cast<int64_t>(sum.at[kLimbs - 1]) * power_of_two(-limb_bits);
      value = largest < kInfiniteMagnitude ? scaled(value, -shift()) : not_finite(sum.at[0]);
      return narrow<T>(static_cast<AccOf<T>>(value));
    }
  }

 private:
  // Brings the largest term to just under 2^limb_bits.
  GPUOPS_DEVICE int shift() const { return limb_bits + 1022 - static_cast<int>(largest >> 20); }

  GPUOPS_DEVICE double not_finite(uint64_t counts) const {
    const bool has_positive = static_cast<uint32_t>(counts) != 0, has_negative = counts >> 32 != 0;
    const bool is_nan = largest > kInfiniteMagnitude || (has_positive && has_negative);
    return bit_cast<double>(uint64_t{is_nan ? 0x7ff8u : has_negative ? 0xfff0u : 0x7ff0u} << 48);
  }

  static GPUOPS_DEVICE double power_of_two(int exponent) {
    return bit_cast<double>(static_cast<uint64_t>(exponent + 1023) << 52);
  }

  // In two steps, as the factor may be beyond a double.
  static GPUOPS_DEVICE double scaled(double value, int exponent) {
    return value * power_of_two(exponent / 2) * power_of_two(exponent - exponent / 2);
  }
};

}  // namespace gpuops::kernels
