// A stretch of a quantised row widens to kSteps vectors, in whichever order is quickest, since a
// dot product does not mind. Each lane's values share a scale.
//
// place_of(step, lane) is where a value lies in the stretch. Times kUnit, widen(step) gives the
// unscaled values. scales(row, places) gives row[places[lane]].
#pragma once

#include "cpu/quantized/formats.h"

namespace gpuops::cpu {
namespace {

constexpr int kSteps = 8, kStretchValues = kSteps * kFloatLanes;

template <class F>
struct Stretch;

#if GPUOPS_VECTOR_BYTES != 32

struct AnyScales {
  static constexpr float kUnit = 1;

  static GPUOPS_INLINE Floats scales(const float* row, const uint32_t* places) {
    return permute(load(row + places[0]), load_bits<Words>(places) - places[0]);
  }
};

// Each lane keeps its own word.
template <Format F>
struct Stretch<FourBits<F>> : AnyScales {
  Words words;

  GPUOPS_INLINE void open(const char* from) {
    words = load_bits<Words>(from);
#ifdef GPUOPS_TARGET
    asm("" : "+v"(words));  // or GCC loads them again for each step
#endif
  }

  static constexpr int place_of(int step, int lane) { return lane * kSteps + step; }
  GPUOPS_INLINE Floats widen(int step) const {
    return FourBits<F>::widen_lowest(words >> 4 * step);
  }
};

template <>
struct Stretch<Fp8> : AnyScales {
  const char* bytes;

  GPUOPS_INLINE void open(const char* from) { bytes = from; }
  static constexpr int place_of(int step, int lane) { return step * kFloatLanes + lane; }
  GPUOPS_INLINE Floats widen(int step) const { return Fp8::widen(bytes + step * kFloatLanes); }
};

#else

// AVX2 cannot look up one of sixteen floats, but it looks up 32 bytes at once. Two tables have the
// bytes of each code's value in bfloat16.
template <Format F>
struct Stretch<FourBits<F>> {
  static constexpr float kUnit = 1;
  __m256i codes;

  GPUOPS_INLINE void open(const char* from) { codes = load_bits<__m256i>(from); }

  static constexpr int place_of(int step, int lane) {
    return lane / 4 * 32 + step / 2 % 2 * 16 + lane % 4 * 4 + step % 2 * 2 + step / 4;
  }

  GPUOPS_INLINE Floats widen(int step) const {
    const auto nibbles = (__m256i)((Words)codes >> step / 4 * 4 & 0x0f0f0f0f);
    const __m256i low = _mm256_shuffle_epi8(table(2), nibbles),
                  high = _mm256_shuffle_epi8(table(3), nibbles);
    const auto pairs =
        (Words)(step / 2 % 2 ? _mm256_unpackhi_epi8(low, high) : _mm256_unpacklo_epi8(low, high));
    return (Floats)(step % 2 ? pairs & 0xffff0000 : pairs << 16);
  }

  static GPUOPS_INLINE Floats scales(const float* row, const uint32_t* places) {
    return _mm256_blend_ps(_mm256_broadcast_ss(row + places[0]),
                           _mm256_broadcast_ss(row + places[4]), 0xf0);
  }

 private:
  static GPUOPS_INLINE __m256i table(int byte) {
    Vector<uint8_t> bytes;
#pragma GCC unroll 32
    for (int i = 0; i < 32; ++i)
      bytes[i] = bit_cast<uint32_t>(F == Format::kInt4 ? i % 16 - 8.f : kE2m1[i % 16]) >> 8 * byte;
    return (__m256i)bytes;
  }
};

// Even and odd bytes become float16 where they lie. NaN's code would be read as 480, so it makes
// the scale NaN.
template <>
struct Stretch<Fp8> {
  static constexpr float kUnit = 256;
  using Shorts = Vector<int16_t>;
  Shorts codes[2];

  GPUOPS_INLINE void open(const char* from) {
    codes[0] = load_bits<Shorts>(from), codes[1] = load_bits<Shorts>(from + kVectorBytes);
  }

  static constexpr int place_of(int step, int lane) {
    return step / 4 * 32 + step % 2 * 16 + lane * 2 + step / 2 % 2;
  }

  GPUOPS_INLINE Floats widen(int step) const {
    const Shorts own = codes[step / 4];
    const Shorts high = step / 2 % 2 ? own : (Shorts)((Vector<uint16_t>)own << 8);
    const auto halves = (__m256i)(high >> 1 & int16_t(0xbf80));
    return _mm256_cvtph_ps(step % 2 ? _mm256_extracti128_si256(halves, 1)
                                    : _mm256_castsi256_si128(halves));
  }

  GPUOPS_INLINE Floats scales(const float* row, const uint32_t* places) const {
    using Bytes = Vector<uint8_t>;
    const Bytes first = (Bytes)codes[0] + (Bytes)codes[0],
                second = (Bytes)codes[1] + (Bytes)codes[1];
    const auto has_nan = (Words)((first > second ? first : second) == 0xfe) != 0;
    return (Floats)((Words)_mm256_broadcast_ss(row + places[0]) | (Words)has_nan);
  }
};

#endif

}  // namespace
}  // namespace gpuops::cpu
