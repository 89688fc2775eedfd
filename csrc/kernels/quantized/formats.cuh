// How each format's codes become values. Every route gives the bits of `dequantize`.
#pragma once

#include "kernels/common/vendor.h"
#include "plan/quantized/packed.h"

namespace gpuops::kernels {

template <Format F>
constexpr int kBitsOf = F == Format::kFp8 ? 8 : 4;

// Loading is apart from widening, so that a thread need not wait for it at once.
GPUOPS_DEVICE uint32_t load_scale(ScaleType type, const char* at) {
  return type == ScaleType::kE8m0      ? *reinterpret_cast<const uint8_t*>(at)
         : type == ScaleType::kFloat32 ? *reinterpret_cast<const uint32_t*>(at)
                                       : *reinterpret_cast<const uint16_t*>(at);
}

// Written without branches, which would cut the loops that call it into short blocks.
GPUOPS_DEVICE float widen_scale(ScaleType type, uint32_t bits) {
  const bool is_e8m0 = type == ScaleType::kE8m0;
  const int shift = is_e8m0 ? 23 : type == ScaleType::kFloat32 ? 0 : 16;
  const uint32_t moved = bits << shift | uint32_t{is_e8m0 && is_e8m0_extreme(bits)} << 22;
  const float half = widen(Float16{static_cast<uint16_t>(bits)});
  return type == ScaleType::kFloat16 ? half : bit_cast<float>(moved);
}

// Unscaled, from the lowest bits of `code`. The floating formats are float16's bits, with another
// bias.
template <Format F>
GPUOPS_DEVICE float widen_code(uint32_t code) {
  if constexpr (F == Format::kInt4) {
    // As the low bits of 2^23, a code counts in ones, which spares a conversion.
    return bit_cast<float>((code & 15) | 0x4b000000) - (0x1p23f + 8);
  } else if constexpr (F == Format::kMxfp4) {
    return widen(Float16{static_cast<uint16_t>((code & 8) << 12 | (code & 7) << 9)}) * 0x1p14f;
  } else {
    const uint32_t magnitude = (code & 0x7f) == 0x7f ? 0x7e00 : (code & 0x7f) << 7;
    return widen(Float16{static_cast<uint16_t>((code & 0x80) << 8 | magnitude)}) * 0x1p8f;
  }
}

}  // namespace gpuops::kernels
