// Each format widens a vector of words to unscaled float32 values.
#pragma once

#include "cpu/simd/vector.h"

namespace gpuops::cpu {
namespace {

using Floats = Vector<float>;
using Words = Vector<uint32_t>;
constexpr int kFloatLanes = kLanes<float>;
constexpr float kE2m1[] = {0, .5f, 1, 1.5f, 2, 3, 4, 6, -0.f, -.5f, -1, -1.5f, -2, -3, -4, -6};

GPUOPS_INLINE Words lane_numbers() {
  Words numbers;
  for (int i = 0; i < kFloatLanes; ++i) numbers[i] = i;
  return numbers;
}

// Only the low bits of a place count.
GPUOPS_INLINE Floats permute(Floats values, Words places) {
#if GPUOPS_VECTOR_BYTES == 64
  return _mm512_maskz_permutexvar_ps(0xffff, (__m512i)places, values);
#elif GPUOPS_VECTOR_BYTES == 32
  return _mm256_permutevar8x32_ps(values, (__m256i)places);
#else
  Floats picked;
  for (int i = 0; i < kFloatLanes; ++i) picked[i] = values[places[i] % kFloatLanes];
  return picked;
#endif
}

template <Format F>
struct FourBits {
  static constexpr int kBits = 4;

  // Of each word's lowest nibble.
  static GPUOPS_INLINE Floats widen_lowest(Words words) {
    if constexpr (F == Format::kInt4) {
      const auto centred = [](Words nibbles) __attribute__((always_inline)) {
        return __builtin_convertvector((Vector<int32_t>)(nibbles & 15) - 8, Floats);
      };
      return kFloatLanes == 16 ? permute(centred(lane_numbers()), words) : centred(words);
    } else if constexpr (kFloatLanes >= 8) {
      const Floats found = permute(load(kE2m1), words);
      return kFloatLanes == 16 ? found : (Floats)((Words)found | (words >> 3 << 31));
    } else {
      Floats found;
      for (int i = 0; i < kFloatLanes; ++i) found[i] = kE2m1[words[i] & 15];
      return found;
    }
  }

  // A vector of neighbouring values.
  static GPUOPS_INLINE Floats widen(const char* from) {
    uint32_t stored[2] = {};
    __builtin_memcpy(stored, from, kFloatLanes / 2);
    const Words lanes = lane_numbers();
    return widen_lowest((lanes < 8 ? Words{} + stored[0] : Words{} + stored[1]) >> lanes % 8 * 4);
  }
};

struct Fp8 {
  static constexpr int kBits = 8;

  // The same bits in float16 are the value over 256. Only NaN carries into the top of the exponent.
  static GPUOPS_INLINE Floats widen(const char* from) {
    using Shorts = Vector<int16_t, kVectorBytes / 2>;
#if GPUOPS_VECTOR_BYTES == 64
    const auto bytes = (Shorts)_mm256_cvtepi8_epi16(load_bits<__m128i>(from));
#elif GPUOPS_VECTOR_BYTES == 32
    const auto bytes = (Shorts)_mm_cvtepi8_epi16(__m128i{load_bits<int64_t>(from)});
#else
    const auto bytes =
        __builtin_convertvector(load_bits<Vector<int8_t, kFloatLanes> >(from), Shorts);
#endif
    const HalfBits bits = (HalfBits)bytes << 7 & 0xbf80;
    Float16 halves[kFloatLanes];
    store_bits(halves, bits | ((bits + 0x80) & 0x4000));
    return load(halves) * 256;
  }
};

template <class Visit>
GPUOPS_INLINE void with_format(Format format, Visit visit) {
  format == Format::kFp8    ? visit(Fp8{})
  : format == Format::kInt4 ? visit(FourBits<Format::kInt4>{})
                            : visit(FourBits<Format::kMxfp4>{});
}

// A vector of bytes. 0 and 255 are the two that need the top bit of the mantissa.
GPUOPS_INLINE Floats widen_e8m0(const char* from) {
#if GPUOPS_VECTOR_BYTES == 32
  const auto bytes = (Words)_mm256_cvtepu8_epi32(__m128i{load_bits<int64_t>(from)});
#else
  const auto bytes = __builtin_convertvector(load_bits<Vector<uint8_t, kFloatLanes> >(from), Words);
#endif
  return (Floats)(bytes << 23 | ((Words)(((bytes + 1) & 0xfe) == 0) & 1 << 22));
}

// Scales [first, first + count) of one row.
GPUOPS_INLINE void widen_scales(float* to, const PackedMatrices& packed, int64_t matrix,
                                int64_t row, int64_t first, int64_t count) {
  const int64_t stride = packed.scale_strides[2];
  const char* const from = packed.scales_of(matrix, row) + first * stride;
  const auto widen_as = [&](auto value) __attribute__((always_inline)) {
    using Scale = decltype(value);
    if (stride == sizeof(Scale))
      return convert_row(to, reinterpret_cast<const Scale*>(from), count);
    for (int64_t i = 0; i < count; ++i) to[i] = widen(load_bits<Scale>(from + i * stride));
  };
  switch (packed.scale_type) {
    case ScaleType::kFloat16:
      return widen_as(Float16{});
    case ScaleType::kBFloat16:
      return widen_as(BFloat16{});
    case ScaleType::kFloat32:
      return widen_as(float{});
    case ScaleType::kE8m0:
      int64_t i = 0;
      for (; stride == 1 && i + kFloatLanes <= count; i += kFloatLanes)
        store(to + i, widen_e8m0(from + i));
      for (; i < count; ++i) to[i] = e8m0_to_float(from[i * stride]);
  }
}

}  // namespace
}  // namespace gpuops::cpu
