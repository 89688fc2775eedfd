// Each format widens its codes to unscaled float32 values.
#pragma once

#include "kernels/common/vendor.h"
#include "plan/quantized/packed.h"

namespace gpuops::kernels {

template <Format F>
constexpr int kBitsOf = F == Format::kFp8 ? 8 : 4;

// Of the lowest bits of `code`. The floating formats are float16's bits, with another bias.
template <Format F>
GPUOPS_DEVICE float widen_code(uint32_t code) {
  if constexpr (F == Format::kInt4) {
    return static_cast<int>(code & 15) - 8;
  } else if constexpr (F == Format::kMxfp4) {
    return widen(Float16{static_cast<uint16_t>((code & 8) << 12 | (code & 7) << 9)}) * 0x1p14f;
  } else {
    const uint32_t magnitude = (code & 0x7f) == 0x7f ? 0x7e00 : (code & 0x7f) << 7;
    return widen(Float16{static_cast<uint16_t>((code & 0x80) << 8 | magnitude)}) * 0x1p8f;
  }
}

GPUOPS_DEVICE float widen_scale(ScaleType type, const char* at) {
  if (type == ScaleType::kE8m0) return e8m0_to_float(*at);
  if (type == ScaleType::kFloat32) return *reinterpret_cast<const float*>(at);
  return type == ScaleType::kFloat16 ? widen(*reinterpret_cast<const Float16*>(at))
                                     : widen(*reinterpret_cast<const BFloat16*>(at));
}

}  // namespace gpuops::kernels
