// The general product. A block of b is packed into the second-level cache, and panels of a are
// packed, one after another, just before they pass over it.
#pragma once

#include "cpu/simd/packing.h"
#include "cpu/simd/register_tile.h"

namespace gpuops::cpu {
namespace {

// Sums that cannot live in the result (half types, strided results) take a buffer this tall.
constexpr int64_t kBufferedRows = 40 * kTileRows;
// A transposed a is packed this many rows at a time, so that whole cache lines are used.
constexpr int64_t kTransposedRows = 8 * kTileRows;

// The length of the fewest equal parts, multiples of `unit` up to `most`, that cover `length`.
int64_t even_part(int64_t length, int64_t most, int64_t unit) {
  return round_up(ceil_div(length, ceil_div(length, most / unit * unit)), unit);
}

template <class T>
void pack_panels(SumOf<T>* to, const Matrix& b, const Window& window) {
  constexpr int64_t kColumns = kTileColumns<SumOf<T>>;
  // Rows of b are read a few at a time from end to end, which the hardware prefetches well.
  const int64_t band = b.column_stride == 1 ? 8 : window.rows;
  if (window.columns % kColumns != 0) {
    std::memset(to + window.columns / kColumns * kColumns * window.rows, 0,
                kColumns * window.rows * sizeof(*to));
  }
  for (int64_t r = 0; r < window.rows; r += band) {
    for (int64_t c = 0; c < window.columns; c += kColumns) {
      pack<T>(to + c * window.rows + r * kColumns, kColumns, b,
              {window.row + r, window.column + c, smaller(band, window.rows - r),
               smaller(kColumns, window.columns - c)});
    }
  }
}

// Sums a window of the result over all of K.
template <class T, class Sum>
void sum_window(const Gemm& gemm, const Window& window, Sum* sums, int64_t pitch, Sum* packed_a,
                Sum* packed_b) {
  if (gemm.k == 0) return start_sums<T>(sums, pitch, gemm, window);
  const bool a_is_transposed = gemm.a.column_stride != 1;
  const int64_t band = a_is_transposed ? kTransposedRows : kTileRows;
  const int64_t most_depth = even_part(gemm.k, kDepth<Sum>, 4);
  for (int64_t k = 0; k < gemm.k; k += most_depth) {
    const int64_t depth = smaller(most_depth, gemm.k - k);
    pack_panels<T>(packed_b, gemm.b, {k, window.column, depth, window.columns});
    for (int64_t r = 0; r < window.rows; r += kTileRows) {
      const int64_t row = window.row + r, rows = smaller(kTileRows, window.rows - r);
      if (r % band == 0) {
        pack<T>(packed_a, kPackedPitch<Sum>, gemm.a,
                {row, k, smaller(band, window.rows - r), depth});
      }
      if (k == 0 && gemm.bias.data) {
        start_sums<T>(sums + r * pitch, pitch, gemm, {row, window.column, rows, window.columns});
      }
      const void* coming =
          a_is_transposed ? static_cast<void*>(packed_a) : gemm.a.at<T>(row + rows, k);
      multiply_tile_row<Sum>(
          {packed_a + r % band * kPackedPitch<Sum>, packed_b, sums + r * pitch, pitch, depth,
           window.columns, k > 0 || gemm.bias.data, static_cast<const char*>(coming),
           a_is_transposed ? 0 : gemm.a.row_stride * int64_t{sizeof(T)}},
          rows);
    }
  }
}

template <class T>
void multiply_packed_as(const Gemm& gemm) {
  using Sum = SumOf<T>;
  const bool sums_in_place = std::is_same_v<T, Sum> && gemm.c.column_stride == 1;
  const int64_t fitting = second_level_cache_bytes() / 2 / (kDepth<Sum> * sizeof(Sum));
  const int64_t columns = even_part(gemm.n, larger(fitting, kTileColumns<Sum>), kTileColumns<Sum>);
  const int64_t rows = sums_in_place ? gemm.m : even_part(gemm.m, kBufferedRows, kTileRows);

  const int64_t a_values = kTransposedRows * kPackedPitch<Sum>, b_values = kDepth<Sum> * columns;
  const int64_t buffer_pitch = columns + kLanes<Sum>;
  const int64_t values = a_values + b_values + (sums_in_place ? 0 : rows * buffer_pitch);
  Sum* const packed_a = reinterpret_cast<Sum*>(thread_scratch(values * sizeof(Sum)));
  Sum* const packed_b = packed_a + a_values;
  Sum* const buffer = packed_b + b_values;

  for (int64_t column = 0; column < gemm.n; column += columns) {
    for (int64_t row = 0; row < gemm.m; row += rows) {
      const Window window{row, column, smaller(rows, gemm.m - row),
                          smaller(columns, gemm.n - column)};
      if (sums_in_place) {
        sum_window<T>(gemm, window, gemm.c.at<Sum>(row, column), gemm.c.row_stride, packed_a,
                      packed_b);
      } else {
        sum_window<T>(gemm, window, buffer, buffer_pitch, packed_a, packed_b);
        finish_sums<T>(buffer, buffer_pitch, gemm, window);
      }
    }
  }
}

void multiply_packed(const Gemm& gemm) {
  with_float_type(gemm.number, [&](auto value) { multiply_packed_as<decltype(value)>(gemm); });
}

}  // namespace
}  // namespace gpuops::cpu
