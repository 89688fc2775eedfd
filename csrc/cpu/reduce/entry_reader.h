// Finds each entry's row and weight, and asks for the rows of later ones.
#pragma once

#include "cpu/simd/vector.h"

namespace gpuops::cpu {
namespace {

template <class Index>
GPUOPS_INLINE bool copy_if_in_range(int32_t* rows, const char* data, int64_t count, int64_t bound) {
  using Unsigned = std::make_unsigned_t<Index>;
  Unsigned largest = 0;
  for (int64_t i = 0; i < count; ++i) {
    const Unsigned index = reinterpret_cast<const Unsigned*>(data)[i];
    rows[i] = static_cast<int32_t>(index);
    largest = index > largest ? index : largest;
  }
  return largest < static_cast<uint64_t>(bound);
}

// The checked rows of `count` entries, with -1 for none. True means that all exist.
bool find_rows(int32_t* rows, const RowPicker picker, int64_t first, int64_t count) {
  if (!picker.has_index()) {
    for (int32_t i = 0; i < count; ++i) rows[i] = static_cast<int32_t>(first) + i;
    return true;
  }
  const Indices& indices = picker.indices;
  const char* const data = indices.data + first * picker.stride;
  if (indices.is_int64
          ? picker.stride == 8 && copy_if_in_range<int64_t>(rows, data, count, indices.bound)
          : picker.stride == 4 && copy_if_in_range<int32_t>(rows, data, count, indices.bound)) {
    return true;
  }
  for (int64_t i = 0; i < count; ++i) rows[i] = checked_row(indices, (first + i) * picker.stride);
  return false;
}

// The row may be -1. Unless it is aligned, its last byte is in one more cache line.
GPUOPS_INLINE void prefetch_row(const DenseRows& rows, int64_t row, int64_t bytes,
                                int64_t last_byte) {
  const uint64_t first = address_of(rows.data) + uint64_t(row) * rows.pitch;
  const auto line = [first](int64_t at) { return reinterpret_cast<const char*>(first + at); };
  if (bytes <= kCacheLine) return __builtin_prefetch(line(0)), __builtin_prefetch(line(last_byte));
  // The second-level cache keeps more misses in flight than the first.
  constexpr int kRead = 0, kToSecondLevel = 2;
  for (int64_t at = 0; at < bytes; at += kCacheLine)
    __builtin_prefetch(line(at), kRead, kToSecondLevel);
  __builtin_prefetch(line(last_byte), kRead, kToSecondLevel);
}

template <class T>
GPUOPS_INLINE AccOf<T> weight_of(const EntryWeights& weights, int64_t weight_row, int64_t head) {
  if (!weights.rows.data) return 1;
  return weights.are_float32 ? *weights.rows.at<float>(weight_row, head)
                             : widen(*weights.rows.at<T>(weight_row, head));
}

template <class T>
GPUOPS_INLINE Vector<AccOf<T>> read(const DenseRows& rows, int64_t row, int64_t column,
                                    Lanes lanes) {
  return lanes.read<T>(rows.data + row * rows.pitch, column);
}

}  // namespace
}  // namespace gpuops::cpu
