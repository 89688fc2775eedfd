// Products with a few rows. They read b once, in place, in whichever order it is stored.
#pragma once

#include "cpu/simd/packing.h"

namespace gpuops::cpu {
namespace {

// The rows of a, and of the sums, are held this many values at a time.
constexpr int64_t kSkinnyLength = 4096;
// Lines of b that are read side by side. Several streams keep more cache misses in flight.
constexpr int kSkinnyStreams = 4;

template <class Sum>
GPUOPS_INLINE Sum sum_of_lanes(Vector<Sum> vector) {
  Sum lanes[kLanes<Sum>];
  store(lanes, vector);
#pragma GCC unroll 4
  for (int half = kLanes<Sum> / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) lanes[i] += lanes[i + half];
  }
  return lanes[0];
}

// For b with contiguous columns: adds dot products to Streams columns of the sums.
template <int Rows, int Streams, class T, class Sum>
GPUOPS_INLINE void add_dots(Sum* sums, const Sum* a, const T* b, int64_t b_pitch, int64_t depth) {
  Vector<Sum> dots[Rows][Streams] = {};
  const int64_t whole = depth / kLanes<T> * kLanes<T>;
  for (int64_t k = 0; k < whole; k += kLanes<T>) {
#pragma GCC unroll 4
    for (int s = 0; s < Streams; ++s) {
      const Vector<Sum> from_b = load(b + s * b_pitch + k);
#pragma GCC unroll 4
      for (int r = 0; r < Rows; ++r) dots[r][s] += load(a + r * kSkinnyLength + k) * from_b;
    }
  }
#pragma GCC unroll 4
  for (int s = 0; s < Streams; ++s) {
#pragma GCC unroll 4
    for (int r = 0; r < Rows; ++r) {
      Sum dot = sum_of_lanes<Sum>(dots[r][s]);
      for (int64_t k = whole; k < depth; ++k)
        dot += a[r * kSkinnyLength + k] * widen(b[s * b_pitch + k]);
      sums[r * kSkinnyLength + s] += dot;
    }
  }
}

// For b with contiguous rows: adds multiples of Streams of them to the sums.
template <int Rows, int Streams, class T, class Sum>
GPUOPS_INLINE void add_multiples(Sum* sums, const Sum* a, const T* b, int64_t b_pitch,
                                 int64_t columns) {
  const auto add = [&](int64_t c, auto read) __attribute__((always_inline)) {
#pragma GCC unroll 4
    for (int r = 0; r < Rows; ++r) {
      Vector<Sum> sum = load(sums + r * kSkinnyLength + c);
#pragma GCC unroll 4
      for (int s = 0; s < Streams; ++s) sum += a[r * kSkinnyLength + s] * read(s);
      store(sums + r * kSkinnyLength + c, sum);
    }
  };
  int64_t c = 0;
  for (; c + kLanes<T> <= columns; c += kLanes<T>) {
    add(c, [&](int s) { return load(b + s * b_pitch + c); });
  }
  if (c == columns) return;
  // The last columns take the same arithmetic, so where a thread's share ends changes no bits.
  T edge[Streams][kLanes<T>] = {};
  for (int s = 0; s < Streams; ++s)
    std::memcpy(edge[s], b + s * b_pitch + c, (columns - c) * sizeof(T));
  add(c, [&](int s) { return load(edge[s]); });
}

template <class T, int Rows = kMostSkinnyRows>
void multiply_skinny_as(const Product& gemm) {
  if constexpr (Rows > 1) {
    if (gemm.m < Rows) return multiply_skinny_as<T, Rows - 1>(gemm);
  }
  using Sum = SumOf<T>;
  Sum* const a = reinterpret_cast<Sum*>(thread_scratch(2 * Rows * kSkinnyLength * sizeof(Sum)));
  Sum* const sums = a + Rows * kSkinnyLength;
  for (int64_t column = 0; column < gemm.n; column += kSkinnyLength) {
    const int64_t columns = smaller(kSkinnyLength, gemm.n - column);
    start_sums<T>(sums, kSkinnyLength, gemm, {0, column, Rows, columns});
    for (int64_t k = 0; k < gemm.k; k += kSkinnyLength) {
      const int64_t depth = smaller(kSkinnyLength, gemm.k - k);
      pack<T>(a, kSkinnyLength, {gemm.a, gemm.a_picks}, {0, k, Rows, depth});
      const T* b = gemm.b.at<T>(k, column);
      int64_t i = 0;
      if (gemm.b.row_stride == 1) {
        const int64_t pitch = gemm.b.column_stride;
        for (; i + kSkinnyStreams <= columns; i += kSkinnyStreams) {
          add_dots<Rows, kSkinnyStreams>(sums + i, a, b + i * pitch, pitch, depth);
        }
        for (; i < columns; ++i) add_dots<Rows, 1>(sums + i, a, b + i * pitch, pitch, depth);
      } else {
        const int64_t pitch = gemm.b.row_stride;
        for (; i + kSkinnyStreams <= depth; i += kSkinnyStreams) {
          add_multiples<Rows, kSkinnyStreams>(sums, a + i, b + i * pitch, pitch, columns);
        }
        for (; i < depth; ++i) add_multiples<Rows, 1>(sums, a + i, b + i * pitch, pitch, columns);
      }
    }
    finish_sums<T>(sums, kSkinnyLength, gemm, {0, column, Rows, columns});
  }
}

void multiply_skinny(const Product& gemm) {
  with_float_type(gemm.number, [&](auto value) { multiply_skinny_as<decltype(value)>(gemm); });
}

}  // namespace
}  // namespace gpuops::cpu
