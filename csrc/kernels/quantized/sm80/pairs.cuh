// Widens quantised values two at a time, into the operands of tensor cores. They get the bits that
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

// The four-bit codes at the foot of each half of a word, unscaled.
template <class T, Format F>
GPUOPS_DEVICE uint32_t nibble_pair(uint32_t codes) {
  constexpr uint32_t kCodeBits = 15 * kBothHalves;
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

// A stack of matrices [n, k].
struct PackedWeights {
  PackedMatrices packed;
  FastDivider block_rows, block_columns;

  static PackedWeights of(const PackedMatrices& packed) {
    return {packed, FastDivider::of(packed.block_rows), FastDivider::of(packed.block_columns)};
  }

  GPUOPS_DEVICE const char* scales_of(int64_t matrix, uint32_t row) const {
    return packed.scales_of(matrix, 0) + block_rows.divide(row) * packed.scale_strides[1];
  }

  // From the start of a row's scales.
  GPUOPS_DEVICE uint32_t scale_offset(uint32_t k) const {
    return block_columns.divide(k) * uint32_t(packed.scale_strides[2]);
  }
};

// A format as the kernels take it. Four-bit values are scaled in pairs if T holds a scale exactly.
template <class T, Format F, bool ScalesInPairs>
struct Codec {
  static constexpr int kBits = kBitsOf<F>;

  static GPUOPS_DEVICE ScaleType scale_type(const PackedMatrices& packed) {
    return F == Format::kMxfp4 ? ScaleType::kE8m0
           : ScalesInPairs     ? kScaleTypeOf<T>
                               : packed.scale_type;
  }

  // What the two below take, from the bits that load_scale() gave.
  static GPUOPS_DEVICE uint32_t factor_of(const PackedMatrices& packed, uint32_t bits) {
    if (ScalesInPairs && F == Format::kInt4) return bits * kBothHalves;
    const float scale = widen_scale(scale_type(packed), bits);
    return ScalesInPairs ? narrow_pair<T>(scale, scale) : bit_cast<uint32_t>(scale);
  }

  // Values 2 * pair and the next, of those in `codes`.
  static GPUOPS_DEVICE uint32_t widen_pair(const Word16& codes, int pair, uint32_t factor) {
    const uint32_t word = codes.at[pair * kBits / 16];
    if constexpr (F == Format::kFp8) return scaled(fp8_pair(word, pair % 2), factor);
    return scaled(__byte_perm(word, word >> 4, 0x4400 + 0x1111 * (pair % 4)), factor);
  }

  // Of a word that holds nothing but the two codes.
  static GPUOPS_DEVICE uint32_t widen_pair(uint32_t codes, uint32_t factor) {
    return scaled(F == Format::kFp8 ? fp8_pair(codes, 0) : codes * 0x1001, factor);
  }

 private:
  static GPUOPS_DEVICE uint32_t scaled(uint32_t halves, uint32_t factor) {
    const auto scale = bit_cast<float>(factor);
    if constexpr (F == Format::kFp8) {
      const auto both = bit_cast<Pack<Float16, 2>>(halves);
      return narrow_pair<T>(widen(both.at[0]) * scale, widen(both.at[1]) * scale);
    } else if constexpr (ScalesInPairs) {
      return multiply_pairs<T>(nibble_pair<T, F>(halves), factor);
    } else {
      return narrow_pair<T>(widen_code<F>(halves) * scale, widen_code<F>(halves >> 16) * scale);
    }
  }
};

// Calls visit(codec), with the one that suits the weights.
#pragma nv_exec_check_disable
template <class T, class Visit>
GPUOPS_HOST_DEVICE void with_codec(const PackedMatrices& packed, Visit visit) {
  if (packed.format == Format::kFp8) return visit(Codec<T, Format::kFp8, false>{});
  if (packed.format == Format::kMxfp4)
    return visit(Codec<T, Format::kMxfp4, std::is_same_v<T, BFloat16>>{});
  packed.scale_type == kScaleTypeOf<T> ? visit(Codec<T, Format::kInt4, true>{})
                                       : visit(Codec<T, Format::kInt4, false>{});
}

}  // namespace gpuops::kernels::sm80
