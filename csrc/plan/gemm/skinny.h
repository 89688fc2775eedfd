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

// 1, 2 or kMaxRowTiles. Groups are uneven, so they get room for more than their mean.
inline int skinny_row_tiles(int64_t rows, int64_t groups) {
  const int64_t most = groups == 1 ? rows : ceil_div(3 * rows, 2 * groups);
  return most <= kSkinnyTileRows ? 1 : most <= 2 * kSkinnyTileRows ? 2 : kMaxRowTiles;
}

// Whether the kernels can load half-type rows as aligned vectors, and count in 32 bits.
inline bool suits_skinny(const Matrix& rows, int64_t n, int64_t k) {
  return n > 0 && k > 0 && (k | n) < kInt32Bound / 2 && rows.column_stride == 1 &&
         widest_word(2 * (k | rows.row_stride) | address_of(rows.data)) == kWidestWord;
}

// Whether a product sums along the rows of a quantised weight, and those are whole aligned vectors.
// Kernels count along a row's scales in 32 bits.
inline bool has_aligned_values(const PackedFactor& weight) {
  const PackedMatrices& packed = weight.packed;
  return weight.is_transposed &&
         packed.columns / packed.block_columns * packed.scale_strides[2] < kInt32Bound &&
         widest_word(address_of(packed.values) | packed.value_strides[0] | packed.value_strides[1] |
                     packed.columns) == kWidestWord;
}

inline bool suits_skinny(const Matrix& rows, const PackedFactor& weight) {
  return suits_skinny(rows, weight.packed.rows, weight.packed.columns) &&
         has_aligned_values(weight);
}

}  // namespace gpuops
