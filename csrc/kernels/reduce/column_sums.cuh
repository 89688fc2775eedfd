// What both scatter_sum designs share: one thread sums one column of some source rows.
#pragma once

#include "base/word.h"
#include "kernels/common/pdl.h"
#include "kernels/launch.h"

namespace gpuops::kernels {

static __device__ __noinline__ int64_t offset_in_deep(const Nest& nest, int64_t point) {
  int64_t offset = 0;
  for (int a = 0; a < nest.rank; ++a) {
    const Division d = divide(point, nest.size[a]);
    offset += d.remainder * nest.stride[a];
    point = d.quotient;
  }
  return offset;
}

GPUOPS_DEVICE int64_t offset_in(const Nest& nest, int64_t point) {
  return nest.rank > 1 ? offset_in_deep(nest, point) : point * nest.stride[0];
}

template <class T, int Vector>
struct ColumnSum {
  using Stored = Pack<T, Vector>;
  // Aligned for the widest access, not to its own size, which can be 32 bytes.
  struct alignas(smaller(sizeof(AccOf<T>) * Vector, kWidestWord)) Sums {
    AccOf<T> at[Vector];
  };

  Sums sums = {};

  template <class Values>
  GPUOPS_DEVICE void add(const Values values) {
#pragma unroll
    for (int v = 0; v < Vector; ++v) sums.at[v] += widen(values.at[v]);
  }

  // Adds column[i * pitch] for i in [first, end), with Batch loads in flight.
  template <int Batch>
  GPUOPS_DEVICE void add_partials(const Sums* column, int64_t pitch, uint32_t first, uint32_t end) {
#pragma unroll 1
    for (; first < end; first += Batch) {
      Sums held[Batch] = {};
#pragma unroll
      for (int b = 0; b < Batch; ++b) {
        if (first + b < end) held[b] = column[(first + b) * pitch];
      }
#pragma unroll
      for (int b = 0; b < Batch; ++b) add(held[b]);
    }
  }

  // Adds the source rows at positions[i], for i in [first, end).
  template <int Batch>
  GPUOPS_DEVICE void add_rows(const char* column, int64_t stride, const uint32_t* positions,
                              uint32_t first, uint32_t end) {
#pragma unroll 1
    for (; first < end; first += Batch) {
      uint32_t rows[Batch];
#pragma unroll
      for (int b = 0; b < Batch; ++b) rows[b] = positions[smaller(first + b, end - 1)];
      Stored held[Batch] = {};
#pragma unroll
      for (int b = 0; b < Batch; ++b) {
        if (first + b < end) held[b] = *reinterpret_cast<const Stored*>(column + rows[b] * stride);
      }
#pragma unroll
      for (int b = 0; b < Batch; ++b) add(held[b]);
    }
  }

  GPUOPS_DEVICE Stored rounded() const {
    Stored values;
#pragma unroll
    for (int v = 0; v < Vector; ++v) values.at[v] = narrow<T>(sums.at[v]);
    return values;
  }
};

GPUOPS_DEVICE const char* source_column(const ScatterLayout& layout, int64_t outer, int64_t inner) {
  return layout.source + offset_in(layout.outer, outer) +
         offset_in(layout.inner, inner * layout.vector);
}

// Calls visit(ColumnSum{}) with the instantiation that `layout` names.
template <class Visit>
void with_column_type(const ScatterLayout& layout, Visit&& visit) {
  with_summed_type(layout.dtype, [&](auto value) {
    using T = decltype(value);
    if (layout.vector == 1) return visit(ColumnSum<T, 1>{});
    if (layout.vector == 2) return visit(ColumnSum<T, 2>{});
    visit(ColumnSum<T, kWidestWord / sizeof(T)>{});
  });
}

}  // namespace gpuops::kernels
