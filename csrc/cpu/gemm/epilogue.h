// The twin of kernels/gemm/epilogue.cuh. Here sums start from the bias, which spares a pass over
// them, and are rounded once at the end. An activation is a pass of its own over unrounded sums.
#pragma once

#include "cpu/gemm/packing.h"

namespace gpuops::cpu {
namespace {

// Starts the sums of a window of the result from the bias, or from zero.
template <class T>
void start_sums(AccOf<T>* sums, int64_t pitch, const Gemm& gemm, const Window& window) {
  if (gemm.bias.data) return pack<T>(sums, pitch, {gemm.bias}, window);
  for (int64_t r = 0; r < window.rows; ++r) {
    std::memset(sums + r * pitch, 0, window.columns * sizeof(*sums));
  }
}

// Rounds finished sums into a window of the result.
template <class T>
void finish_sums(const AccOf<T>* sums, int64_t pitch, const Gemm& gemm, const Window& window) {
  for (int64_t r = 0; r < window.rows; ++r) {
    const auto write = [&](auto* row) {
      narrow_row(row, gemm.c.column_stride, sums + r * pitch, window.columns);
    };
    gemm.dtypes[kC] == kDTypeOf<T> ? write(gemm.c.at<T>(window.row + r, window.column))
                                   : write(gemm.c.at<AccOf<T>>(window.row + r, window.column));
  }
}

}  // namespace
}  // namespace gpuops::cpu
