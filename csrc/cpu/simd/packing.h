// Copies part of a matrix into dense rows of the type that it is summed in. This one step absorbs
// transposes, strides and half types.
#pragma once

#include "cpu/simd/shuffles.h"

namespace gpuops::cpu {
namespace {

struct Window {
  int64_t row, column, rows, columns;
};

// Half types are widened a few source lines at a time, and then transposed as float32.
template <class T>
void pack_transposed(SumOf<T>* to, int64_t pitch, const T* from, int64_t from_pitch, int64_t rows,
                     int64_t columns) {
  constexpr int kBytes = sizeof(SumOf<T>);
  // Each pass fills whole cache lines of the destination, and reads that many source lines at once.
  constexpr int64_t kLines = kCacheLine / kBytes, kLength = 32;
  for (int64_t c = 0; c < columns; c += kLines) {
    const int64_t lines = smaller(kLines, columns - c);
    for (int64_t r = 0; r < rows; r += kLength) {
      const int64_t length = smaller(kLength, rows - r);
      const T* first = from + c * from_pitch + r;
      char* const target = reinterpret_cast<char*>(to + r * pitch + c);
      if constexpr (sizeof(T) == kBytes) {
        transpose<kBytes>(target, pitch * kBytes, reinterpret_cast<const char*>(first),
                          from_pitch * kBytes, lines, length);
      } else {
        SumOf<T> wide[kLines][kLength];
        for (int64_t l = 0; l < lines; ++l) widen_row(wide[l], first + l * from_pitch, length);
        transpose<kBytes>(target, pitch * kBytes, reinterpret_cast<char*>(wide), sizeof(wide[0]),
                          lines, length);
      }
    }
  }
}

template <class T>
void pack(SumOf<T>* to, int64_t pitch, const Matrix& matrix, const Window& window) {
  const T* from = matrix.at<T>(window.row, window.column);
  const int64_t row_stride = matrix.row_stride, column_stride = matrix.column_stride;
  const int64_t rows = window.rows, columns = window.columns;
  if (column_stride == 1) {
    for (int64_t r = 0; r < rows; ++r) widen_row(to + r * pitch, from + r * row_stride, columns);
  } else if (row_stride == 1) {
    pack_transposed(to, pitch, from, column_stride, rows, columns);
  } else {
    for (int64_t r = 0; r < rows; ++r) {
      for (int64_t c = 0; c < columns; ++c) {
        to[r * pitch + c] = widen(from[r * row_stride + c * column_stride]);
      }
    }
  }
}

// Starts the sums of a window of the result from the bias, or from zero.
template <class T>
void start_sums(SumOf<T>* sums, int64_t pitch, const Gemm& gemm, const Window& window) {
  if (gemm.bias.data) return pack<T>(sums, pitch, gemm.bias, window);
  for (int64_t r = 0; r < window.rows; ++r) {
    std::memset(sums + r * pitch, 0, window.columns * sizeof(*sums));
  }
}

// Rounds finished sums into a window of the result.
template <class T>
void finish_sums(const SumOf<T>* sums, int64_t pitch, const Gemm& gemm, const Window& window) {
  for (int64_t r = 0; r < window.rows; ++r) {
    narrow_row(gemm.c.at<T>(window.row + r, window.column), gemm.c.column_stride, sums + r * pitch,
               window.columns);
  }
}

}  // namespace
}  // namespace gpuops::cpu
