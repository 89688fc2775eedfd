// The rows of a DequantizeJob, a vector at a time.
#pragma once

#include "cpu/quantized/formats.h"

namespace gpuops::cpu {
namespace {

template <class F, class T>
void expand_rows_as(const DequantizeJob job, int64_t begin, int64_t end) {
  const PackedWindow window = job.window;
  const int64_t block = job.packed.block_columns, last = window.column + window.columns;
  const int64_t first_scale = window.column / block, count = ceil_div(last, block) - first_scale;
  float* const scales = reinterpret_cast<float*>(thread_scratch(count * sizeof(float)));
  for (int64_t line = begin; line < end; ++line) {
    const int64_t matrix = window.first_matrix + line / window.rows,
                  row = window.row + line % window.rows;
    const char* const values = job.packed.values_of(matrix, row);
    T* to = reinterpret_cast<T*>(job.result) + line * window.columns;
    // The hardware's prefetcher does not follow short pieces of long rows.
    if (window.columns < job.packed.columns) {
      constexpr int kRowsAhead = 4;
      prefetch(values + kRowsAhead * job.packed.value_strides[1] + window.column * F::kBits / 8,
               window.columns * F::kBits / 8 + kCacheLine - 1);
      __builtin_prefetch(job.packed.scales_of(matrix, row + kRowsAhead) +
                         first_scale * job.packed.scale_strides[2]);
    }
    widen_scales(scales, job.packed, matrix, row, first_scale, count);
    const auto write = [&](Floats products, int64_t lanes) __attribute__((always_inline)) {
      if constexpr (sizeof(T) == 8) {
        for (int i = 0; i < lanes; ++i) to[i] = products[i];
      } else {
        lanes == kFloatLanes ? store(to, products) : store_first(to, lanes, products);
      }
      to += lanes;
    };
    for (int64_t s = 0, column = window.column; s < count; ++s) {
      const int64_t stop = smaller((first_scale + s + 1) * block, last);
      const float scale = scales[s];
      for (; column + kFloatLanes <= stop; column += kFloatLanes)
        write(F::widen(values + column * F::kBits / 8) * scale, kFloatLanes);
      if (column == stop) continue;
      char rest[kFloatLanes] = {};
      __builtin_memcpy(rest, values + column * F::kBits / 8,
                       ceil_div((stop - column) * F::kBits, 8));
      write(F::widen(rest) * scale, stop - column);
    }
  }
}

// Lines count the window's rows, matrix by matrix.
void expand_rows(const DequantizeJob& job, int64_t begin, int64_t end) {
  with_float_type(job.dtype, [&](auto value) {
    with_format(job.packed.format, [&](auto format) {
      expand_rows_as<decltype(format), decltype(value)>(job, begin, end);
    });
  });
}

}  // namespace
}  // namespace gpuops::cpu
