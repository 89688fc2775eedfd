// The additions of scatter_sum.
#pragma once

#include "cpu/simd/vector.h"

namespace gpuops::cpu {
namespace {

// Sums of this many columns stay in L1.
constexpr int64_t kSummedColumns = 4096;
// How many source bytes are asked for ahead of the row being added.
constexpr int64_t kSourceBytesAhead = 2048;
// And how many positions ahead a row of sums is.
constexpr int64_t kRowsAhead = 8;

// Adds columns [first, first + count) of a source row to `sums`.
template <class T>
GPUOPS_INLINE void add_row(AccOf<T>* sums, const char* row, const Axes<1>* strided, int64_t first,
                           int64_t count) {
  if (strided) {
    const int64_t step = (*strided)[0].stride[0];
    const auto add = [&](const Offsets<1>& at, int64_t length) {
      for (int64_t i = 0; i < length; ++i) *sums++ += widen(load_bits<T>(row + at[0] + i * step));
    };
    if (strided->size() == 1) return add({first * step}, count);
    return for_each_line(*strided, first, first + count, add);
  }
  const T* values = reinterpret_cast<const T*>(row) + first;
  int64_t i = 0;
  for (; i + kLanes<T> <= count; i += kLanes<T>) store(sums + i, load(sums + i) + load(values + i));
  for (; i < count; ++i) sums[i] += widen(values[i]);
}

const Axes<1>* strided_columns(const ScatterJob& job) {
  return job.inner_is_contiguous() ? nullptr : &job.inner;
}

template <class T>
void add_to_block_as(const ScatterJob& job, const ResultBlock& block) {
  constexpr bool kIsHalf = !std::is_same_v<T, AccOf<T>>;
  const Axes<1>* strided = strided_columns(job);
  const int64_t width = count_points(job.inner), columns = block.columns;
  const int64_t pitch = kIsHalf ? columns : width;
  T* const corner =
      reinterpret_cast<T*>(block.result) + block.first_row * width + block.first_column;
  auto* const sums = static_cast<AccOf<T>*>(kIsHalf ? static_cast<void*>(block.scratch) : corner);
  // Whole rows follow one another, and are one long line.
  const int64_t lines = columns == width ? 1 : block.rows, length = block.rows / lines * columns;
  for (int64_t l = 0; block.starts && l < lines; ++l)
    std::memset(sums + l * pitch, 0, length * sizeof(*sums));

  const char* const source = block.source;
  const int64_t first_row = block.first_row, first_column = block.first_column;
  const Placement* const end = block.placements + block.count;
  for (const Placement* p = block.placements; p != end; ++p) {
    if (p->row < 0) continue;
    if (width == 1) {
      sums[p->row - first_row] += widen(load_bits<T>(source + p->offset));
      continue;
    }
    if (end - p > kRowsAhead) {
      prefetch(reinterpret_cast<const char*>(sums + (p[kRowsAhead].row - first_row) * pitch),
               smaller(columns * int64_t{sizeof(*sums)}, 2 * kCacheLine));
    }
    add_row<T>(sums + (p->row - first_row) * pitch, source + p->offset, strided, first_column,
               columns);
  }
  for (int64_t l = 0; kIsHalf && block.finishes && l < lines; ++l)
    narrow_row(corner + l * width, 1, sums + l * pitch, length);
}

template <class T>
void sum_rows_as(const ScatterJob& job, const SortedRows& rows) {
  const Axes<1>* strided = strided_columns(job);
  const int64_t width = count_points(job.inner), last = rows.starts[rows.count];
  const int64_t prefetched = smaller(width * int64_t{sizeof(T)}, kSourceBytesAhead / 4);
  const int64_t ahead = smaller(kSourceBytesAhead / prefetched, 16);
  alignas(kCacheLine) AccOf<T> sums[kSummedColumns];
  for (int64_t r = 0; r < rows.count; ++r) {
    T* result = reinterpret_cast<T*>(rows.result) + r * width;
    if (rows.starts[r] == rows.starts[r + 1]) {
      std::memset(result, 0, width * sizeof(T));
      continue;
    }
    for (int64_t first = 0; first < width; first += kSummedColumns) {
      const int64_t count = smaller(kSummedColumns, width - first);
      std::memset(sums, 0, count * sizeof(*sums));
      for (int64_t i = rows.starts[r]; i < rows.starts[r + 1]; ++i) {
        if (i + ahead < last) prefetch(rows.source + rows.offsets[i + ahead], prefetched);
        add_row<T>(sums, rows.source + rows.offsets[i], strided, first, count);
      }
      narrow_row(result + first, 1, sums, count);
    }
  }
}

void add_to_block(const ScatterJob& job, const ResultBlock& block) {
  with_summed_type(job.dtype, [&](auto value) { add_to_block_as<decltype(value)>(job, block); });
}

void sum_rows(const ScatterJob& job, const SortedRows& rows) {
  with_summed_type(job.dtype, [&](auto value) { sum_rows_as<decltype(value)>(job, rows); });
}

}  // namespace
}  // namespace gpuops::cpu
