// Quantised weights, as checkpoints store them.
#pragma once

#include "base/dtype.h"

namespace gpuops {

enum class Format : uint8_t { kNone, kFp8, kInt4, kMxfp4 };

// kE8m0 is a byte s, for 2^(s - 127), and for NaN if it is 255.
enum class ScaleType : uint8_t { kFloat16, kBFloat16, kFloat32, kE8m0 };

// Four-bit values share a scale in multiples of so many, and a block of fp8 is so long and wide.
constexpr int kScaleUnit = 32, kFp8Block = 128;

// A stack of matrices [rows, columns], whose rows are contiguous. Strides are in bytes.
struct PackedMatrices {
  Format format;
  ScaleType scale_type;
  int64_t rows, columns;
  const char *values, *scales;
  int64_t value_strides[2], scale_strides[3];  // along the stack first
  int64_t block_rows, block_columns;           // of the values that share a scale

  GPUOPS_HOST_DEVICE const char* values_of(int64_t matrix, int64_t row) const {
    return values + matrix * value_strides[0] + row * value_strides[1];
  }

  GPUOPS_HOST_DEVICE const char* scales_of(int64_t matrix, int64_t row) const {
    return scales + matrix * scale_strides[0] + row / block_rows * scale_strides[1];
  }
};

// As an exponent, 0 and 255 need the top bit of the fraction too, to be 2^-127 and NaN.
GPUOPS_HOST_DEVICE bool is_e8m0_extreme(uint32_t byte) { return byte - 1 >= 254; }

GPUOPS_HOST_DEVICE float e8m0_to_float(uint8_t byte) {
  return bit_cast<float>(uint32_t{byte} << 23 | uint32_t{is_e8m0_extreme(byte)} << 22);
}

// Part of each matrix. Its first column is a multiple of kScaleUnit.
struct PackedWindow {
  int64_t first_matrix, matrices, row, rows, column, columns;
};

// The result is contiguous: each value times its scale in float32, rounded once.
struct DequantizeJob {
  PackedMatrices packed;
  PackedWindow window;
  DType dtype;
  char* result;
};

// The b of a product, whose own description of b is then not used.
struct PackedFactor {
  PackedMatrices packed;
  bool is_transposed;  // so that the product sums along the stored rows
};

}  // namespace gpuops
