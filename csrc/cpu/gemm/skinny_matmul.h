// Products with a few rows. They read b once, in place, in whichever order it is stored.
#pragma once

#include "cpu/gemm/epilogue.h"

namespace gpuops::cpu {
namespace {

// The rows of a, and of the sums, are held this many values at a time.
constexpr int64_t kSkinnyLength = 4096;
// Lines of b that are read side by side. Several streams keep more cache misses in flight.
constexpr int kSkinnyStreams = 4;
// Their sums, or their factors, fill most of the registers. More rows find the lines in the cache.
constexpr int kRowsAtOnce = kVectorBytes == 64 ? 6 : 3;

// One line more than a row needs, so that rows fall into different cache sets.
constexpr int64_t kSkinnyPitch = kSkinnyLength + kCacheLine / sizeof(float);

// For b with contiguous columns: adds dot products to Streams columns of the sums.
template <int Rows, int Streams, class T, class Sum>
GPUOPS_INLINE void add_dots(Sum* sums, const Sum* a, const T* b, int64_t b_pitch, int64_t k_count) {
  Vector<Sum> dots[Rows][Streams] = {};
  const auto add = [&](int64_t k, auto read) __attribute__((always_inline)) {
    Vector<Sum> from_b[Streams];
#pragma GCC unroll 4
    for (int s = 0; s < Streams; ++s) from_b[s] = read(b + s * b_pitch + k);
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      const Vector<Sum> from_a = read(a + r * kSkinnyPitch + k);
#pragma GCC unroll 4
      for (int s = 0; s < Streams; ++s) dots[r][s] += from_a * from_b[s];
    }
  };
  int64_t k = 0;
  for (; k + kLanes<T> <= k_count; k += kLanes<T>) add(k, [](auto* from) { return load(from); });
  if (k < k_count) add(k, [&](auto* from) { return load_first(from, k_count - k); });
#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
    for (int s = 0; s < Streams; ++s) {
      sums[r * kSkinnyPitch + s] += sum_of_lanes<Sum, kVectorBytes>(dots[r][s]);
    }
  }
}

// For b with contiguous rows: adds multiples of Streams of them to the sums.
template <int Rows, int Streams, class T, class Sum>
GPUOPS_INLINE void add_multiples(Sum* sums, const Sum* a, const T* b, int64_t b_pitch,
                                 int64_t columns) {
  Sum factors[Rows][Streams];
  for (int r = 0; r < Rows; ++r) {
    for (int s = 0; s < Streams; ++s) factors[r][s] = a[r * kSkinnyPitch + s];
  }
  const auto add = [&](int64_t c, auto read) __attribute__((always_inline)) {
    Vector<Sum> from_b[Streams];
#pragma GCC unroll 4
    for (int s = 0; s < Streams; ++s) from_b[s] = read(b + s * b_pitch + c);
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      Vector<Sum> sum = load(sums + r * kSkinnyPitch + c);
#pragma GCC unroll 4
      for (int s = 0; s < Streams; ++s) sum += factors[r][s] * from_b[s];
      store(sums + r * kSkinnyPitch + c, sum);
    }
  };
  int64_t c = 0;
  for (; c + kLanes<T> <= columns; c += kLanes<T>) add(c, [](auto* from) { return load(from); });
  // The last columns take the same arithmetic, so where a thread's share ends changes no bits.
  if (c < columns) add(c, [&](auto* from) { return load_first(from, columns - c); });
}

// Part of b, as lines along its contiguous side.
template <class T>
struct Lines {
  const T* first;
  int64_t pitch, length;
  bool are_columns;
};

template <int Streams, int Rows = kRowsAtOnce, class T, class Sum>
void add_lines(Sum* sums, const Sum* a, int64_t rows, const Lines<T>& b, int64_t line) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return add_lines<Streams, Rows - 1>(sums, a, rows, b, line);
  }
  const T* const from = b.first + line * b.pitch;
  b.are_columns ? add_dots<Rows, Streams>(sums + line, a, from, b.pitch, b.length)
                : add_multiples<Rows, Streams>(sums, a + line, from, b.pitch, b.length);
}

template <class T>
void multiply_skinny_as(const Product& gemm) {
  using Sum = AccOf<T>;
  Sum* const a = reinterpret_cast<Sum*>(thread_scratch(2 * gemm.m * kSkinnyPitch * sizeof(Sum)));
  Sum* const sums = a + gemm.m * kSkinnyPitch;
  const int64_t rows = ceil_div(gemm.m, ceil_div(gemm.m, kRowsAtOnce));
  for (int64_t column = 0; column < gemm.n; column += kSkinnyLength) {
    const int64_t columns = smaller(kSkinnyLength, gemm.n - column);
    start_sums<T>(sums, kSkinnyPitch, gemm, {0, column, gemm.m, columns});
    for (int64_t k = 0; k < gemm.k; k += kSkinnyLength) {
      const int64_t k_count = smaller(kSkinnyLength, gemm.k - k);
      pack<T>(a, kSkinnyPitch, {gemm.a, gemm.a_picks}, {0, k, gemm.m, k_count});
      const Lines<T> b =
          gemm.b.row_stride == 1
              ? Lines<T>{gemm.b.at<T>(k, column), gemm.b.column_stride, k_count, true}
              : Lines<T>{gemm.b.at<T>(k, column), gemm.b.row_stride, columns, false};
      const int64_t lines = b.are_columns ? columns : k_count;
      for (int64_t line = 0, streams; line < lines; line += streams) {
        streams = line + kSkinnyStreams <= lines ? kSkinnyStreams : 1;
        for (int64_t r = 0; r < gemm.m; r += rows) {
          const int64_t at = r * kSkinnyPitch, count = smaller(rows, gemm.m - r);
          streams > 1 ? add_lines<kSkinnyStreams>(sums + at, a + at, count, b, line)
                      : add_lines<1>(sums + at, a + at, count, b, line);
        }
      }
    }
    finish_sums<T>(sums, kSkinnyPitch, gemm, {0, column, gemm.m, columns});
  }
}

void multiply_skinny(const Product& gemm) {
  with_float_type(gemm.dtypes[kA], [&](auto value) { multiply_skinny_as<decltype(value)>(gemm); });
}

}  // namespace
}  // namespace gpuops::cpu
