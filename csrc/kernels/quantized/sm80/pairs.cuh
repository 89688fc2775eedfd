// Widens quantised values two at a time, into the operands of tensor cores. They get the bits that
// `dequantize` gives them.
#pragma once

#include "kernels/gemm/sm80/ptx.cuh"
#include "kernels/quantized/formats.cuh"

namespace gpuops::kernels::sm80 {

constexpr uint32_t kBothHalves = 0x10001, kSignBits = 0x8000 * kBothHalves;
constexpr uint32_t kCodeBits = 15 * kBothHalves;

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

// The four-bit codes at the foot of each half of a word, unscaled. mxfp4 needs zeros above them.
template <class T, Format F>
GPUOPS_DEVICE uint32_t nibble_pair(uint32_t codes) {
  if constexpr (F == Format::kInt4) {
    // As the low bits of 128 or 1024, a code counts in ones. Adding -136 or -1032 leaves q - 8.
    constexpr bool kIsBFloat16 = std::is_same_v<T, BFloat16>;
    constexpr uint32_t kBase = kIsBFloat16 ? 0x4300 : 0x6400, kOne = kIsBFloat16 ? 0x3f80 : 0x3c00;
    return fma_pairs<T>(and_or(codes, kCodeBits, kBase * kBothHalves), kOne * kBothHalves,
                        (kBase + 8) * kBothHalves + kSignBits);
  } else {
    // One multiplication copies a code to bfloat16's sign and to the foot of its exponent.
    constexpr uint32_t kTwoToThe126 = 0x7e80 * kBothHalves;
    return multiply_pairs<T>(codes * 0x1040 & 0x81c0 * kBothHalves, kTwoToThe126);
  }
}

// A stack of matrices [n, k].
struct PackedWeights {
  PackedMatrices packed;
  uint32_t block_row_bits;  // a block has a power of two of rows, or all of them
  FastDivider block_columns;

  static PackedWeights of(const PackedMatrices& packed) {
    return {packed, uint32_t(smaller(ceil_log2(packed.block_rows), 31)),
            FastDivider::of(packed.block_columns)};
  }

  GPUOPS_DEVICE const char* scales_of(int64_t matrix, uint32_t row) const {
    return packed.scales_of(matrix, 0) + (row >> block_row_bits) * packed.scale_strides[1];
  }

  // Asks L2 for the start of a row. That is safe even while the kernel ahead may write it.
  GPUOPS_DEVICE void prefetch(uint32_t row, uint32_t most_bytes) const {
    const uint32_t bytes = uint32_t(packed.columns) >> (packed.format != Format::kFp8);
    prefetch_to_l2(packed.values_of(0, row), smaller(bytes, most_bytes));
    prefetch_to_l2(scales_of(0, row));
  }

  // From the start of a row's scales.
  GPUOPS_DEVICE uint32_t scale_offset(uint32_t k) const {
    return block_columns.divide(k) * uint32_t(packed.scale_strides[2]);
  }
};

// The type that a format's scales usually have. Kernels are a tenth quicker for knowing it.
template <class T, Format F>
constexpr ScaleType kUsualScales = F == Format::kMxfp4           ? ScaleType::kE8m0
                                   : F == Format::kFp8           ? ScaleType::kFloat32
                                   : std::is_same_v<T, BFloat16> ? ScaleType::kBFloat16
                                                                 : ScaleType::kFloat16;

// A format as the kernels take it.
template <class T, Format F, bool HasUsualScales>
struct Codec {
  static constexpr int kBits = kBitsOf<F>;
  // Where T holds a scale exactly.
  static constexpr bool kScalesInPairs =
      F == Format::kInt4 ? HasUsualScales : F == Format::kMxfp4 && std::is_same_v<T, BFloat16>;

  static GPUOPS_DEVICE ScaleType scale_type(const PackedMatrices& packed) {
    return HasUsualScales ? kUsualScales<T, F> : packed.scale_type;
  }

  // What the two below take, from the bits that load_scale() gave.
  static GPUOPS_DEVICE uint32_t factor_of(const PackedMatrices& packed, uint32_t bits) {
    if (kScalesInPairs && F == Format::kInt4) return bits * kBothHalves;
    if (kScalesInPairs) return (2 * bits + is_e8m0_extreme(bits)) * (kBothHalves << 6);
    return bit_cast<uint32_t>(widen_scale(scale_type(packed), bits));
  }

  // Values 2 * pair and the next, of those in `codes`.
  static GPUOPS_DEVICE uint32_t widen_pair(const Word16& codes, int pair, uint32_t factor) {
    const uint32_t word = codes.at[pair * kBits / 16];
    if constexpr (F == Format::kFp8) return scaled(fp8_pair(word, pair % 2), factor);
    constexpr uint32_t kEvenCodes = 0x0f0f0f0f;
    if constexpr (F == Format::kMxfp4) {
      return scaled(prmt(word & kEvenCodes, word >> 4 & kEvenCodes, 0x8480 + 0x101 * (pair % 4)),
                    factor);
    }
    return scaled(__byte_perm(word, word >> 4, 0x4400 + 0x1111 * (pair % 4)), factor);
  }

  // Of a word that holds nothing but the two codes.
  static GPUOPS_DEVICE uint32_t widen_pair(uint32_t codes, uint32_t factor) {
    if constexpr (F == Format::kFp8) return scaled(fp8_pair(codes, 0), factor);
    return scaled(codes * 0x1001 & (F == Format::kMxfp4 ? kCodeBits : ~0u), factor);
  }

 private:
  static GPUOPS_DEVICE uint32_t scaled(uint32_t halves, uint32_t factor) {
    const auto scale = bit_cast<float>(factor);
    if constexpr (F == Format::kFp8) {
      const auto both = bit_cast<Pack<Float16, 2>>(halves);
      return narrow_pair<T>(widen(both.at[0]) * scale, widen(both.at[1]) * scale);
    } else if constexpr (kScalesInPairs) {
      return multiply_pairs<T>(nibble_pair<T, F>(halves), factor);
    } else {
      return narrow_pair<T>(widen_code<F>(halves) * scale, widen_code<F>(halves >> 16) * scale);
    }
  }
};

// Calls visit(codec), with the one that suits the weights.
#pragma nv_exec_check_disable
template <class T, class Visit>
__attribute__((always_inline)) GPUOPS_HOST_DEVICE void with_codec(const PackedMatrices& packed,
                                                                  Visit visit) {
  constexpr Format kFp8 = Format::kFp8, kInt4 = Format::kInt4;
  if (packed.format == Format::kMxfp4) return visit(Codec<T, Format::kMxfp4, true>{});
  if (packed.format == kFp8) {
    return packed.scale_type == kUsualScales<T, kFp8> ? visit(Codec<T, kFp8, true>{})
                                                      : visit(Codec<T, kFp8, false>{});
  }
  packed.scale_type == kUsualScales<T, kInt4> ? visit(Codec<T, kInt4, true>{})
                                              : visit(Codec<T, kInt4, false>{});
}

}  // namespace gpuops::kernels::sm80
