// Widens quantised values two at a time, into the operands of mma.sync. They get the bits that
// `dequantize` gives them.
#pragma once

#include "kernels/gemm/sm80/ptx.cuh"
#include "kernels/quantized/formats.cuh"

namespace gpuops::kernels::sm80 {

constexpr uint32_t kBothHalves = 0x10001, kSignBits = 0x8000 * kBothHalves;

template <class T>
constexpr ScaleType kScaleTypeOf =
    std::is_same_v<T, BFloat16> ? ScaleType::kBFloat16 : ScaleType::kFloat16;

// Adding -0 keeps the sign of a zero.
template <class T>
GPUOPS_DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  return fma_pairs<T>(a, b, kSignBits);
}

// Two fp8 codes, from one half of a word, as float16.
GPUOPS_DEVICE uint32_t fp8_pair(uint32_t word, int half) {
#if __CUDA_ARCH__ >= 890
  return cvt_e4m3x2(word >> 16 * half);
#else
  const uint32_t codes = __byte_perm(word, 0, half ? 0x3424 : 0x1404);
  const uint32_t magnitudes = codes >> 1 & 0x3f80 * kBothHalves;
  // Only NaN's magnitude carries into the top bit of the exponent, which makes it float16's NaN.
  const uint32_t carries = (magnitudes + 0x80 * kBothHalves) & 0x4000 * kBothHalves;
  constexpr uint32_t k256 = 0x5c00 * kBothHalves;
  return multiply_pairs<Float16>((codes & kSignBits) | magnitudes | carries, k256);
#endif
}

// The two four-bit codes in one byte of a word, unscaled.
template <class T, Format F>
GPUOPS_DEVICE uint32_t nibble_pair(uint32_t word, int byte) {
  constexpr uint32_t kCodeBits = 15 * kBothHalves;
  const uint32_t codes = __byte_perm(word, word >> 4, 0x4400 + 0x1111 * byte);
  if constexpr (F == Format::kInt4) {
    // As the low bits of 128 or 1024, a code counts in ones. Adding -136 or -1032 leaves q - 8.
    constexpr bool kIsBFloat16 = std::is_same_v<T, BFloat16>;
    constexpr uint32_t kBase = kIsBFloat16 ? 0x4300 : 0x6400, kOne = kIsBFloat16 ? 0x3f80 : 0x3c00;
    return fma_pairs<T>(and_or(codes, kCodeBits, kBase * kBothHalves), kOne * kBothHalves,
                        (kBase + 8) * kBothHalves + kSignBits);
  } else {
    // One multiplication copies a code to bfloat16's sign and to the foot of its exponent.
    constexpr uint32_t kTwoToThe126 = 0x7e80 * kBothHalves;
    return multiply_pairs<T>((codes & kCodeBits) * 0x1040 & 0x81c0 * kBothHalves, kTwoToThe126);
  }
}

// Values 2 * pair and the next, of those in `codes`. Four-bit values may be scaled in pairs, if T
// holds the scale exactly.
template <class T, Format F, bool ScalesInPairs>
GPUOPS_DEVICE uint32_t widen_pair(const Word16& codes, int pair, float scale) {
  const uint32_t word = codes.at[pair * kBitsOf<F> / 16];
  if constexpr (F == Format::kFp8) {
    const auto both = bit_cast<Pack<Float16, 2>>(fp8_pair(word, pair % 2));
    return narrow_pair<T>(widen(both.at[0]) * scale, widen(both.at[1]) * scale);
  } else if constexpr (ScalesInPairs) {
    return multiply_pairs<T>(nibble_pair<T, F>(word, pair % 4), narrow_pair<T>(scale, scale));
  } else {
    const uint32_t byte = word >> pair % 4 * 8;
    return narrow_pair<T>(widen_code<F>(byte) * scale, widen_code<F>(byte >> 4) * scale);
  }
}

}  // namespace gpuops::kernels::sm80
