// The parts of an expert layer that are not grouped products.
//
// An assignment is one token's choice of one expert. There are `per_token` for each token.
#pragma once

#include "plan/gemm/skinny.h"
#include "plan/index/indices.h"

namespace gpuops {

// result[t] is the sum over j of weights[t, j] * rows[inverse_order[t, j]], in that order. A
// negative place adds nothing. All four are contiguous.
struct CombineJob {
  DType dtype;
  int64_t tokens, per_token, width;
  const char* rows;
  const int32_t* inverse_order;
  const char* weights;  // null for ones
  bool weights_are_float32;
  char* result;
};

// One product of every assignment's row with its expert's matrix, for layers with so few tokens
// that reading the matrices is all the work. Nothing is sorted, and result row p is assignment p's.
struct DecodeProduct {
  int64_t n, k;
  Matrix rows, weight, bias;  // the last two of expert 0; the weight is [k, n]
  int64_t weight_stride, bias_stride;
  int64_t assignments_per_row;
  Activation activation;
  char* result;         // contiguous
  PackedFactor packed;  // stands in for the weight, if it has a format

  bool is_packed() const { return packed.packed.format != Format::kNone; }
};

struct DecodeJob {
  DType dtype;
  Indices ids;  // contiguous; the bound is the number of experts
  int64_t assignments;
  DecodeProduct up, down;
  // Without a gradient, `inverse_order` is written: p, or -1 for an absent expert. With one, the
  // first product's pre-activation is also kept, in the rows that `kept_inverse_order` gives.
  int32_t* inverse_order;
  char* preactivation;
  const int32_t* kept_inverse_order;
  bool is_invariant;  // sums must have the bits that the grouped kernels give them
};

// Every block reads all the ids.
constexpr int kMaxDecodedAssignments = 512;

// Whether few experts would need a second pass over their matrices.
inline bool is_decoding(int64_t assignments, int64_t per_token, int64_t experts) {
  return assignments <= kMaxDecodedAssignments && (assignments <= kSkinnyTileRows * per_token ||
                                                   assignments <= kSkinnyTileRows / 2 * experts);
}

// Whether the decoding kernel can load the product's operands as aligned vectors.
inline bool suits_decoding(const DecodeProduct& product) {
  if (product.is_packed()) return suits_skinny(product.rows, product.packed);
  const Matrix& weight = product.weight;
  const bool is_k_major = weight.row_stride == 1;
  const int64_t width = product.n / product.activation.halves();
  const uint64_t lengths =
      product.weight_stride | (is_k_major ? weight.column_stride : weight.row_stride | width);
  return suits_skinny(product.rows, product.n, product.k) &&
         (is_k_major || weight.column_stride == 1) &&
         widest_word(2 * lengths | address_of(weight.data)) == kWidestWord;
}

}  // namespace gpuops
