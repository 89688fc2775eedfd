// The innermost loop of the packed product: one tile of sums, held in registers.
#pragma once

#include "cpu/simd/vector.h"

namespace gpuops::cpu {
namespace {

// 24 of AVX-512's 32 registers hold sums, or 12 of the 16 that narrower instruction sets have.
constexpr int kTileRows = kVectorBytes == 64 ? 12 : 6;
constexpr int kTileVectors = 2;

template <class Sum>
constexpr int kTileColumns = kTileVectors * kLanes<Sum>;

// How much of K is summed before a tile returns to memory. Rows of a this long stay in the
// L1 cache while b streams past them.
template <class Sum>
constexpr int kBlockK = 1024 / sizeof(Sum);

// One line more than a row needs, so that rows fall into different cache sets.
template <class Sum>
constexpr int kPackedPitch = kBlockK<Sum> + kCacheLine / sizeof(Sum);

// A shallow tile is done before memory answers, so rounded results are fetched this far ahead.
constexpr int kTilesAhead = 3;

// A panel of a against every panel of a packed block of b.
template <class T, class Sum = AccOf<T>>
struct TileRow {
  const Sum* a;  // [rows][kPackedPitch]
  const Sum* b;  // [panels][K][kTileColumns]
  Sum* c;
  int64_t c_pitch;
  int64_t k_count;
  int64_t columns;
  bool accumulates;
  // Unless null, the sums are finished: they are rounded into this, and c is only read.
  T* rounded;
  int64_t rounded_pitch;
  // Rows that will be packed next, fetched a line at a time between the multiplications.
  const char* coming[kTileRows];
};

template <class Format, int Rows, int Vectors, class T, class Sum>
GPUOPS_INLINE void multiply_tile(const TileRow<T, Sum>& row, int64_t first, const char* coming) {
  constexpr int kStep = kLanes<Sum>, kUnroll = 4;
  const Sum* a = row.a;
  const Sum* b = row.b + first * row.k_count;
  Sum* const c = row.c + first;
  const int64_t c_pitch = row.c_pitch, k_count = row.k_count;
  const bool rounds = !std::is_same_v<T, Sum> && row.rounded;

  Vector<Sum> sums[Rows][Vectors] = {};
  const auto step = [&](int k) __attribute__((always_inline)) {
    Vector<Sum> from_b[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) from_b[v] = load(b + k * kTileColumns<Sum> + v * kStep);
#pragma GCC unroll 16
    for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        sums[r][v] = Format::multiply_add(sums[r][v], a[r * kPackedPitch<Sum> + k], from_b[v]);
      }
    }
  };
  if (const int64_t ahead = first + kTilesAhead * kTileColumns<Sum>;
      rounds && ahead < row.columns) {
    for (int r = 0; r < Rows; ++r) __builtin_prefetch(row.rounded + r * row.rounded_pitch + ahead);
  }
  int64_t k = 0;
  for (int64_t line = 0; k + kUnroll <= k_count; k += kUnroll, ++line) {
    if (line < Rows) {
      prefetch(reinterpret_cast<const char*>(c + line * c_pitch), Vectors * kVectorBytes);
    } else {
      __builtin_prefetch(coming + (line - Rows) / 2 * kCacheLine, 0, 2);
    }
#pragma GCC unroll 4
    for (int u = 0; u < kUnroll; ++u) {
      prefetch(reinterpret_cast<const char*>(b + (u + 4 * kUnroll) * kTileColumns<Sum>),
               Vectors * kVectorBytes);
      step(u);
    }
    a += kUnroll;
    b += kUnroll * kTileColumns<Sum>;
  }
  for (; k < k_count; ++k, ++a, b += kTileColumns<Sum>) step(0);

  const int64_t columns = row.columns - first;
  const bool accumulates = row.accumulates;
  const int64_t last = smaller(columns - (Vectors - 1) * kStep, kStep);
  const auto write = [&](auto* tile, int64_t pitch) __attribute__((always_inline)) {
#pragma GCC unroll 16
    for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        const Sum* from = c + r * c_pitch + v * kStep;
        auto* to = tile + r * pitch + v * kStep;
        if (v < Vectors - 1 || last == kStep) {
          store(to, accumulates ? load(from) + sums[r][v] : sums[r][v]);
        } else {
          store_first(to, last, accumulates ? load_first(from, last) + sums[r][v] : sums[r][v]);
        }
      }
    }
  };
  rounds ? write(row.rounded + first, row.rounded_pitch) : write(c, c_pitch);
}

template <class Format, int Rows = kTileRows, class T, class Sum>
void multiply_tile_row(const TileRow<T, Sum>& row, int64_t rows) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return multiply_tile_row<Format, Rows - 1>(row, rows);
  }
  for (int64_t first = 0, tile = 0; first < row.columns; first += kTileColumns<Sum>, ++tile) {
    const char* coming = row.coming[smaller(tile, Rows - 1)];
    if (row.columns - first > kLanes<Sum>) {
      multiply_tile<Format, Rows, kTileVectors>(row, first, coming);
    } else {
      multiply_tile<Format, Rows, 1>(row, first, coming);
    }
  }
}

}  // namespace
}  // namespace gpuops::cpu
