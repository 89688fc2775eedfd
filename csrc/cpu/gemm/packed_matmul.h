// The general product. A block of b is packed into L2, and panels of a are
// packed, one after another, just before they pass over it.
#pragma once

#include "cpu/gemm/epilogue.h"
#include "cpu/gemm/register_tile.h"

namespace gpuops::cpu {
namespace {

// Sums that cannot live in the result (half types, strided results) take a buffer this tall.
constexpr int64_t kBufferedRows = 88 * kTileRows;
// A transposed a is packed this many rows at a time, so that whole cache lines are used.
constexpr int64_t kTransposedRows = 8 * kTileRows;

// The length of the fewest equal parts, multiples of `unit` up to `most`, that cover `length`.
inline int64_t even_part(int64_t length, int64_t most, int64_t unit) {
  return round_up(ceil_div(length, ceil_div(length, most / unit * unit)), unit);
}

// A format says how values are packed into words, and how words are multiplied. This one widens
// each value to the type that it is summed in.
template <class T>
struct Widened {
  using Value = T;
  using Sum = AccOf<T>;
  static constexpr int kValuesPerWord = 1;

  static GPUOPS_INLINE Vector<Sum> multiply_add(Vector<Sum> sums, Sum a, Vector<Sum> b) {
#if GPUOPS_VECTOR_BYTES == 32
    // Given the choice, GCC moves sums between registers, and spills some of them on every step.
    const Vector<Sum> all_a = a - Vector<Sum>{};
    if constexpr (std::is_same_v<Sum, float>) {
      asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sums) : "x"(all_a), "x"(b));
    } else {
      asm volatile("vfmadd231pd %2, %1, %0" : "+x"(sums) : "x"(all_a), "x"(b));
    }
    return sums;
#else
    return sums + a * b;
#endif
  }

  static void pack(Sum* to, int64_t pitch, const Source& source, const Window& window, bool) {
    cpu::pack<T>(to, pitch, source, window);
  }
};

template <class Format, class Sum>
void pack_panels(Sum* to, const Source& b, const Window& window) {
  constexpr int64_t kColumns = kTileColumns<Sum>;
  const int64_t words = ceil_div(window.rows, Format::kValuesPerWord);
  // Rows of b are read a few at a time from end to end, which the hardware prefetches well.
  const int64_t band = b.reads_along_rows() ? 8 : window.rows;
  if (window.columns % kColumns != 0) {
    std::memset(to + window.columns / kColumns * kColumns * words, 0,
                kColumns * words * sizeof(Sum));
  }
  for (int64_t r = 0; r < window.rows; r += band) {
    for (int64_t c = 0; c < window.columns; c += kColumns) {
      Format::pack(to + c * words + r / Format::kValuesPerWord * kColumns, kColumns, b,
                   {window.row + r, window.column + c, smaller(band, window.rows - r),
                    smaller(kColumns, window.columns - c)},
                   /*k_is_columns=*/false);
    }
  }
}

template <class T>
bool sums_in_place(const Gemm& gemm) {
  return gemm.dtypes[kC] == kDTypeOf<AccOf<T>> && gemm.c.column_stride == 1;
}

// Sums a window of the result over all of K.
template <class Format, class Sum>
void sum_window(const Product& gemm, const Window& window, Sum* sums, int64_t pitch, Sum* packed_a,
                Sum* packed_b) {
  using T = typename Format::Value;
  const bool is_buffered = !sums_in_place<T>(gemm);
  if (gemm.k == 0) {
    start_sums<T>(sums, pitch, gemm, window);
    if (is_buffered) finish_sums<T>(sums, pitch, gemm, window);
    return;
  }
  const Source a{gemm.a, gemm.a_picks};
  const bool along_rows = a.reads_along_rows();
  const int64_t band = along_rows ? kTileRows : kTransposedRows;
  const int64_t max_k = even_part(gemm.k, kBlockK<Sum> * Format::kValuesPerWord, 8);
  for (int64_t k = 0; k < gemm.k; k += max_k) {
    const int64_t k_count = smaller(max_k, gemm.k - k);
    pack_panels<Format>(packed_b, {gemm.b, gemm.b_picks},
                        {k, window.column, k_count, window.columns});
    for (int64_t r = 0; r < window.rows; r += kTileRows) {
      const int64_t row = window.row + r, rows = smaller(kTileRows, window.rows - r);
      if (r % band == 0) {
        Format::pack(packed_a, kPackedPitch<Sum>, a,
                     {row, k, smaller(band, window.rows - r), k_count}, /*k_is_columns=*/true);
      }
      // Sums that are finished in one pass need not leave L1.
      Sum* const row_sums = is_buffered && k_count == gemm.k ? sums : sums + r * pitch;
      const Window strip{row, window.column, rows, window.columns};
      if (k == 0 && gemm.bias.data) start_sums<T>(row_sums, pitch, gemm, strip);
      const bool finishes = is_buffered && k + k_count == gemm.k;
      // Rounded straight from the registers, the stores drain while the next tile is multiplied.
      const bool tiles_round = finishes && gemm.c.column_stride == 1;
      TileRow<T> tiles{packed_a + r % band * kPackedPitch<Sum>,
                       packed_b,
                       row_sums,
                       pitch,
                       ceil_div(k_count, Format::kValuesPerWord),
                       window.columns,
                       k > 0 || gemm.bias.data,
                       tiles_round ? gemm.c.at<T>(row, window.column) : nullptr,
                       gemm.c.row_stride};
      for (int64_t i = 0; i < kTileRows; ++i) {
        const T* coming =
            along_rows && row + rows + i < gemm.m ? a.row<T>(row + rows + i, k) : nullptr;
        tiles.coming[i] =
            coming ? reinterpret_cast<const char*>(coming) : reinterpret_cast<char*>(packed_a);
        // Each tile fetches one row, so those beyond the number of tiles are asked for here.
        if (i * kTileColumns<Sum> >= window.columns) prefetch(tiles.coming[i], k_count * sizeof(T));
      }
      multiply_tile_row<Format>(tiles, rows);
      if (finishes && !tiles_round) finish_sums<T>(row_sums, pitch, gemm, strip);
    }
  }
}

template <class Format>
void multiply_packed_as(const Product& gemm) {
  using T = typename Format::Value;
  using Sum = typename Format::Sum;
  const bool in_place = sums_in_place<T>(gemm);
  const int64_t fitting = second_level_cache_bytes() / 2 / (kBlockK<Sum> * sizeof(Sum));
  const int64_t columns = even_part(gemm.n, larger(fitting, kTileColumns<Sum>), kTileColumns<Sum>);
  const int64_t rows = in_place ? gemm.m : even_part(gemm.m, kBufferedRows, kTileRows);

  const int64_t a_values = kTransposedRows * kPackedPitch<Sum>, b_values = kBlockK<Sum> * columns;
  const int64_t buffer_pitch = columns + kLanes<Sum>;
  const int64_t values = a_values + b_values + (in_place ? 0 : rows * buffer_pitch);
  Sum* const packed_a = reinterpret_cast<Sum*>(thread_scratch(values * sizeof(Sum)));
  Sum* const packed_b = packed_a + a_values;
  Sum* const buffer = packed_b + b_values;

  for (int64_t column = 0; column < gemm.n; column += columns) {
    for (int64_t row = 0; row < gemm.m; row += rows) {
      const Window window{row, column, smaller(rows, gemm.m - row),
                          smaller(columns, gemm.n - column)};
      if (in_place) {
        sum_window<Format>(gemm, window, gemm.c.at<Sum>(row, column), gemm.c.row_stride, packed_a,
                           packed_b);
      } else {
        sum_window<Format>(gemm, window, buffer, buffer_pitch, packed_a, packed_b);
      }
    }
  }
}

inline void multiply_packed(const Product& gemm) {
  with_float_type(gemm.dtypes[kA],
                  [&](auto value) { multiply_packed_as<Widened<decltype(value)>>(gemm); });
}

}  // namespace
}  // namespace gpuops::cpu
