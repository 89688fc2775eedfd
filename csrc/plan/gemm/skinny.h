// Skinny products have so few rows for each weight that reading the weights is all the work.
#pragma once

#include "plan/gemm/gemm.h"
#include "plan/quantized/packed.h"

namespace gpuops {

// A pass over the weights serves up to kMaxRowTiles tiles of kSkinnyTileRows rows.
constexpr int kSkinnyTileRows = 8, kMaxRowTiles = 4;
// Beyond two passes, writing a quantised weight out and reading it back moves fewer bytes than
// loading the rows for each strip does.
constexpr int kMaxSkinnyRows = 2 * kMaxRowTiles * kSkinnyTileRows;

// A warp's sums meet the others' in shared memory, in rows that are padded to spread over the
// banks.
constexpr int skinny_sum_bytes(int row_tiles, int columns) {
  return row_tiles * kSkinnyTileRows * (columns + 4) * sizeof(float);
}

// Whether the kernels can load half-type rows as aligned vectors, and count in 32 bits.
inline bool suits_skinny(const Matrix& rows, int64_t n, int64_t k) {
  return n > 0 && k > 0 && (k | n) < kInt32Bound / 2 && rows.column_stride == 1 &&
         widest_word(2 * (k | rows.row_stride) | address_of(rows.data)) == kWidestWord;
}

// Whether a product sums along the rows of a quantised weight, and those are whole aligned vectors.
// Kernels hold the strides of rows, and count along a row's scales, in 32 bits.
inline bool has_aligned_values(const PackedFactor& weight) {
  const PackedMatrices& packed = weight.packed;
  return weight.is_transposed &&
         (packed.value_strides[1] | packed.scale_strides[1]) < kInt32Bound &&
         packed.columns / packed.block_columns * packed.scale_strides[2] < kInt32Bound &&
         widest_word(address_of(packed.values) | packed.value_strides[0] | packed.value_strides[1] |
                     packed.columns) == kWidestWord;
}

inline bool suits_skinny(const Matrix& rows, const PackedFactor& weight) {
  return suits_skinny(rows, weight.packed.rows, weight.packed.columns) &&
         has_aligned_values(weight);
}

}  // namespace gpuops
