// Each format widens a vector of words to unscaled float32 values.
#pragma once

#include "cpu/simd/vector.h"

namespace gpuops::cpu {
namespace {

using Floats = Vector<float>;
using Words = Vector<uint32_t>;
constexpr int kFloatLanes = kLanes<float>;
// A stretch of a row is kSteps vectors of values.
constexpr int kSteps = 8, kStretchValues = kSteps * kFloatLanes;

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
    static constexpr float kE2m1[] = {0,    .5f,  1,  1.5f,  2,  3,  4,  6,
                                      -0.f, -.5f, -1, -1.5f, -2, -3, -4, -6};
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

  // Within a stretch, each lane keeps its own word. A dot product does not mind the order.
  static constexpr int place_of(int step, int lane) { return lane * kSteps + step; }
  static GPUOPS_INLINE Words open(const char* stretch) {
    Words words = load_bits<Words>(stretch);
#ifdef GPUOPS_TARGET
    asm("" : "+v"(words));  // or GCC loads them again for each step
#endif
    return words;
  }
  static GPUOPS_INLINE Floats widen(Words stretch, int step) {
    return widen_lowest(stretch >> 4 * step);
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

  static constexpr int place_of(int step, int lane) { return step * kFloatLanes + lane; }
  static GPUOPS_INLINE const char* open(const char* stretch) { return stretch; }
  static GPUOPS_INLINE Floats widen(const char* stretch, int step) {
    return widen(stretch + step * kFloatLanes);
  }
};

template <class Visit>
GPUOPS_INLINE void with_format(Format format, Visit visit) {
  format == Format::kFp8    ? visit(Fp8{})
  : format == Format::kInt4 ? visit(FourBits<Format::kInt4>{})
                            : visit(FourBits<Format::kMxfp4>{});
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
      if (stride == 1) {  // the same loop, which the compiler can then vectorise
        for (int64_t i = 0; i < count; ++i) to[i] = e8m0_to_float(from[i]);
      } else {
        for (int64_t i = 0; i < count; ++i) to[i] = e8m0_to_float(from[i * stride]);
      }
  }
}

}  // namespace
}  // namespace gpuops::cpu
