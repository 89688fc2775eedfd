// A batch of matrix products: c = a b + bias.
#pragma once

#include "base/axes.h"
#include "plan/gemm/activation.h"

namespace gpuops {

// Strides are in elements.
struct Matrix {
  char* data;
  int64_t row_stride;
  int64_t column_stride;

  GPUOPS_HOST_DEVICE Matrix transposed() const { return {data, column_stride, row_stride}; }

  template <class T>
  GPUOPS_HOST_DEVICE T* at(int64_t row, int64_t column) const {
    return reinterpret_cast<T*>(data) + row * row_stride + column * column_stride;
  }
};

// The operands of Gemm::batch, whose strides are in elements.
enum GemmOperand { kA, kB, kBias, kC };

// By GemmOperand. The kernels take a, b and the bias in one dtype, and c in that or in its
// accumulator's.
struct GemmDTypes {
  DType of[4];

  static GemmDTypes all(DType dtype) { return {{dtype, dtype, dtype, dtype}}; }
  GPUOPS_HOST_DEVICE DType operator[](GemmOperand which) const { return of[which]; }
};

// The part of a product's epilogue that only some kernels can fuse. The product is not a batch, and
// c is contiguous.
struct Fusion {
  Activation activation;
  // Forward: c gets the activation's result, and this, if not null, the pre-activation.
  char* preactivation;
  // Backward: the product is the gradient of the activation's result, and c is not written.
  ActivationGradient gradient;

  GPUOPS_HOST_DEVICE bool is_backward() const { return gradient.preactivation != nullptr; }

  // Of the activation's result, for a product with n columns.
  GPUOPS_HOST_DEVICE int64_t width(int64_t n) const {
    return activation.is_gated && !is_backward() ? n / 2 : n;
  }
};

// m and n are at least 1; k may be 0. Without a bias, bias.data is null.
struct Gemm {
  GemmDTypes dtypes;
  int64_t m, n, k;
  Matrix a, b, bias, c;
  Axes<4> batch;
  // No sum's order may depend on m, on the batch, or on a's layout.
  bool is_invariant = false;

  // The same numbers, computed as c^T = b^T a^T + bias^T.
  Gemm transposed() const;
  // The products that start `offsets` elements in, and repeat along `axes`.
  Gemm part(const Offsets<4>& offsets, Axes<4> axes = {}) const;
};

// Turns a batch that shares one b into more rows, and gives strides of sides of length 1, which
// are arbitrary, the values that kernels read fastest.
void simplify(Gemm& gemm);

}  // namespace gpuops
