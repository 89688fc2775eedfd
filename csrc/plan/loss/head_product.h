// The three products of a head with its loss, as Hopper's kernels take them. They leave out the
// tokens that do not count.
//
// In the usual case nothing passes over the logits between them. The first product stores exp(z),
// with 0 for the target. A row's gradient is that times one number, which the second product
// applies to its result, and the third finds in x. Both add the target's own term unrounded, since
// it is most of the gradient. A tile whose z are too large or small for that subtracts their
// largest, and the loss's kernel then brings its row to one scale.
#pragma once

#include "plan/gemm/sm90.h"
#include "plan/loss/cross_entropy.h"

namespace gpuops {

// One tile's.
constexpr int kLogitsPerTotal = kSm90Tiles[kWideTile].shape.columns;

// The range of a tile's largest z in which nothing is subtracted. bfloat16 then holds both the
// exponentials, and x over their sum.
constexpr float kLeastPlainZ = -30, kMostPlainZ = 40;

struct HeadProduct {
  // The first also writes the loss's totals, and without a c nothing else. The K of the last is the
  // tokens, and after the first chunk it adds to c.
  enum Kind : uint8_t { kLogits, kRowGradient, kWeightGradient };

  Kind kind;
  GemmLaunch gemm;
  LiveTokens live;
  CrossEntropyJob loss;
  // The weight's gradient from exponentials: where each class ends among the tokens, sorted by
  // target, and in the row of its last one, the sum of their terms.
  const int32_t* class_ends;
  const float* class_terms;

  GPUOPS_HOST_DEVICE bool adds() const { return kind == kWeightGradient && live.first > 0; }
};

// Only the sizes and dtypes of `logits` count.
bool suits_head_products(const GemmLaunch& logits, Multiplier multiplier, const Chip& chip);

Sm90Plan plan_head_product(const HeadProduct& product, const Chip& chip);

}  // namespace gpuops
