// Vectors of the chosen width, and conversion between stored values and the type they are summed
// in. Like every header that routines.h includes, it is private to one instruction set's file.
#pragma once

#define GPUOPS_INLINE inline __attribute__((always_inline))

namespace gpuops::cpu {
namespace {

constexpr int kVectorBytes = GPUOPS_VECTOR_BYTES;

template <class T, int Bytes>
struct VectorType {
  typedef T type __attribute__((vector_size(Bytes)));
};

template <class T, int Bytes = kVectorBytes>
using Vector = typename VectorType<T, Bytes>::type;

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(AccOf<T>);

using HalfBits = Vector<uint16_t, kVectorBytes / 2>;

template <class V>
GPUOPS_INLINE V load_bits(const void* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof(V));
  return value;
}

template <class V>
GPUOPS_INLINE void store_bits(void* to, V value) {
  __builtin_memcpy(to, &value, sizeof(V));
}

// One value.

template <class T>
GPUOPS_INLINE AccOf<T> widen(T value) {
  if constexpr (std::is_same_v<T, AccOf<T>>) {
    return value;
#ifdef GPUOPS_TARGET
  } else if constexpr (std::is_same_v<T, Float16>) {
    return _cvtsh_ss(value.bits);
#endif
  } else {
    return to_float(value);
  }
}

template <class T>
GPUOPS_INLINE T narrow(AccOf<T> value) {
  if constexpr (std::is_same_v<T, Float16>) {
    return to_float16(value);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return to_bfloat16(value);
  } else {
    return value;
  }
}

// kLanes values.

template <class T>
GPUOPS_INLINE Vector<AccOf<T>> load(const T* from) {
  return load_bits<Vector<T>>(from);
}

GPUOPS_INLINE Vector<float> load(const BFloat16* from) {
#if GPUOPS_VECTOR_BYTES == 64
  const auto bits = (Vector<uint32_t>)_mm512_maskz_cvtepu16_epi32(0xffff, load_bits<__m256i>(from));
#elif GPUOPS_VECTOR_BYTES == 32
  const auto bits = (Vector<uint32_t>)_mm256_cvtepu16_epi32(load_bits<__m128i>(from));
#else
  const auto bits = __builtin_convertvector(load_bits<HalfBits>(from), Vector<uint32_t>);
#endif
  return (Vector<float>)(bits << 16);
}

GPUOPS_INLINE Vector<float> load(const Float16* from) {
#if GPUOPS_VECTOR_BYTES == 64
  return _mm512_maskz_cvtph_ps(0xffff, load_bits<__m256i>(from));
#elif GPUOPS_VECTOR_BYTES == 32
  return _mm256_cvtph_ps(load_bits<__m128i>(from));
#else
  return Vector<float>{widen(from[0]), widen(from[1]), widen(from[2]), widen(from[3])};
#endif
}

template <class T>
GPUOPS_INLINE void store(T* to, Vector<AccOf<T>> values) {
  store_bits(to, values);
}

GPUOPS_INLINE void store(BFloat16* to, Vector<float> values) {
#ifdef GPUOPS_CONVERTS_BFLOAT16
  store_bits(to, _mm512_cvtneps_pbh(values));
#else
  const auto bits = (Vector<uint32_t>)values;
  const auto nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  const auto rounded = values != values ? 0x7fc0 : nearest_even;
#if GPUOPS_VECTOR_BYTES == 32
  store_bits(to, _mm_packus_epi32(_mm256_castsi256_si128((__m256i)rounded),
                                  _mm256_extracti128_si256((__m256i)rounded, 1)));
#else
  store_bits(to, __builtin_convertvector(rounded, HalfBits));
#endif
#endif
}

GPUOPS_INLINE void store(Float16* to, Vector<float> values) {
#if GPUOPS_VECTOR_BYTES == 64
  store_bits(to, _mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT));
#elif GPUOPS_VECTOR_BYTES == 32
  store_bits(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#else
  for (int i = 0; i < kLanes<float>; ++i) to[i] = narrow<Float16>(values[i]);
#endif
}

// The first `count` lanes, from 0 to kLanes. The others load as zeros, and touch no memory.

template <class T>
GPUOPS_INLINE Vector<AccOf<T>> load_first(const T* from, int64_t count) {
  T values[kLanes<T>] = {};
#if GPUOPS_VECTOR_BYTES == 64
  const uint64_t lanes = (uint64_t{1} << count) - 1;
  if constexpr (sizeof(T) == 2) store_bits(values, _mm256_maskz_loadu_epi16(lanes, from));
  if constexpr (sizeof(T) == 4) store_bits(values, _mm512_maskz_loadu_epi32(lanes, from));
  if constexpr (sizeof(T) == 8) store_bits(values, _mm512_maskz_loadu_epi64(lanes, from));
#else
#if GPUOPS_VECTOR_BYTES == 32
  if constexpr (sizeof(T) >= 4) {
    const auto words = static_cast<int32_t>(count * (sizeof(T) / 4));
    const auto wanted = (__m256i)(Vector<int32_t>{0, 1, 2, 3, 4, 5, 6, 7} < words);
    store_bits(values, _mm256_maskload_epi32(reinterpret_cast<const int*>(from), wanted));
    return load(values);
  }
#endif
  for (int i = 0; i < kLanes<T>; ++i) {
    if (i < count) values[i] = from[i];
  }
#endif
  return load(values);
}

template <class T>
GPUOPS_INLINE void store_first(T* to, int64_t count, Vector<AccOf<T>> sums) {
  T values[kLanes<T>];
  store(values, sums);
#if GPUOPS_VECTOR_BYTES == 64
  const uint64_t lanes = (uint64_t{1} << count) - 1;
  if constexpr (sizeof(T) == 2) _mm256_mask_storeu_epi16(to, lanes, load_bits<__m256i>(values));
  if constexpr (sizeof(T) == 4) _mm512_mask_storeu_epi32(to, lanes, load_bits<__m512i>(values));
  if constexpr (sizeof(T) == 8) _mm512_mask_storeu_epi64(to, lanes, load_bits<__m512i>(values));
#else
  for (int i = 0; i < kLanes<T>; ++i) {
    if (i < count) to[i] = values[i];
  }
#endif
}

// Up to kLanes values of a row.
struct Lanes {
  int64_t count;

  template <class T>
  GPUOPS_INLINE Vector<AccOf<T>> read(const char* tensor, int64_t at) const {
    const T* from = reinterpret_cast<const T*>(tensor) + at;
    return count >= kLanes<T> ? load(from) : load_first(from, count);
  }

  template <class T>
  GPUOPS_INLINE void write(char* tensor, int64_t at, Vector<AccOf<T>> values) const {
    T* const to = reinterpret_cast<T*>(tensor) + at;
    count >= kLanes<T> ? store(to, values) : store_first(to, count, values);
  }
};

template <class Sum, int Bytes>
GPUOPS_INLINE Sum sum_of_lanes(Vector<Sum, Bytes> vector) {
  if constexpr (Bytes == 2 * sizeof(Sum)) {
    return vector[0] + vector[1];
  } else {
    Vector<Sum, Bytes / 2> halves[2];
    store_bits(halves, vector);
    return sum_of_lanes<Sum, Bytes / 2>(halves[0] + halves[1]);
  }
}

// Any number of values.

template <class To, class From>
GPUOPS_INLINE void convert_row(To* to, const From* from, int64_t count) {
  int64_t i = 0;
  for (; i + kLanes<From> <= count; i += kLanes<From>) {
    store(to + i, load(from + i));
    asm("");  // keeps the compiler from calling memcpy for a few vectors
  }
  if (i < count) store_first(to + i, count - i, load_first(from + i, count - i));
}

template <class T>
GPUOPS_INLINE void narrow_row(T* to, int64_t to_step, const AccOf<T>* from, int64_t count) {
  if (to_step == 1) return convert_row(to, from, count);
  for (int64_t i = 0; i < count; ++i) to[i * to_step] = narrow<T>(from[i]);
}

}  // namespace
}  // namespace gpuops::cpu
