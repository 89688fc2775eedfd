// Copies part of a matrix into dense rows of the type that it is summed in. This one step absorbs
// transposes, strides, half types and gathers.
#pragma once

#include "cpu/copy/shuffles.h"

namespace gpuops::cpu {
namespace {

struct Window {
  int64_t row, column, rows, columns;

  Window transposed() const { return {column, row, columns, rows}; }
};

struct Source {
  Matrix matrix;
  Picks picks;

  Source transposed() const { return {matrix.transposed(), picks.transposed()}; }

  bool reads_along_rows() const {
    return picks.rows || (!picks.columns && (matrix.column_stride == 1 || matrix.row_stride != 1));
  }

  // Null for a row of zeros. The columns must not be picked.
  template <class T>
  const T* row(int64_t r, int64_t column) const {
    if (!picks.rows) return matrix.at<T>(r, column);
    return picks.rows[r] < 0 ? nullptr : matrix.at<T>(0, column) + picks.rows[r];
  }
};

// Each pass of a transpose fills whole cache lines, and so reads that many source lines at once.
template <class Sum>
constexpr int64_t kTransposedLines = kCacheLine / sizeof(Sum);
constexpr int64_t kTransposedLength = 64;

// Writes `lines` lines of `length` words as rows of `to`, or as its columns.
// read(words, line, first, count) makes part of a line.
template <class Sum, class Read>
GPUOPS_INLINE void pack_lines(Sum* to, int64_t pitch, bool transposes, int64_t lines,
                              int64_t length, Read read) {
  if (!transposes) {
    for (int64_t l = 0; l < lines; ++l) read(to + l * pitch, l, 0, length);
    return;
  }
  alignas(kCacheLine) Sum staged[kTransposedLines<Sum>][kTransposedLength];
  for (int64_t line = 0; line < lines; line += kTransposedLines<Sum>) {
    const int64_t height = smaller(kTransposedLines<Sum>, lines - line);
    for (int64_t first = 0; first < length; first += kTransposedLength) {
      const int64_t count = smaller(kTransposedLength, length - first);
      for (int64_t l = 0; l < height; ++l) read(staged[l], line + l, first, count);
      transpose<sizeof(Sum)>(reinterpret_cast<char*>(to + first * pitch + line),
                             pitch * sizeof(Sum), reinterpret_cast<char*>(staged),
                             sizeof(staged[0]), height, count);
    }
  }
}

template <class T>
void pack(AccOf<T>* to, int64_t pitch, const Source& source, const Window& window) {
  const bool transposes = !source.reads_along_rows();
  const Source from = transposes ? source.transposed() : source;
  const Window part = transposes ? window.transposed() : window;
  const int64_t step = from.matrix.column_stride;
  if (std::is_same_v<T, AccOf<T>> && transposes && step == 1 && !from.picks.any()) {
    return transpose<sizeof(AccOf<T>)>(
        reinterpret_cast<char*>(to), pitch * sizeof(T),
        reinterpret_cast<const char*>(from.row<T>(part.row, part.column)),
        from.matrix.row_stride * sizeof(T), part.rows, part.columns);
  }
  pack_lines(to, pitch, transposes, part.rows, part.columns,
             [&](AccOf<T>* words, int64_t r, int64_t first, int64_t count) {
               const T* values = from.row<T>(part.row + r, part.column + first);
               if (!values) {
                 std::memset(words, 0, count * sizeof(*words));
               } else if (step == 1) {
                 convert_row(words, values, count);
               } else {
                 for (int64_t i = 0; i < count; ++i) words[i] = widen(values[i * step]);
               }
             });
}

}  // namespace
}  // namespace gpuops::cpu
