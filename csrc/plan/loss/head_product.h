// The three products of a head with its loss, as Hopper's kernels take them. They leave out the
// tokens that do not count.
#pragma once

#include "plan/gemm/sm90.h"
#include "plan/loss/cross_entropy.h"

namespace gpuops {

// One tile's.
constexpr int kLogitsPerTotal = kSm90Tiles[kWideTile].shape.columns;

struct HeadProduct {
  enum Kind : uint8_t {
    kLogits,          // which also writes the loss's totals, and without a c nothing else
    kRowGradient,     //
    kWeightGradient,  // whose K is the tokens. After the first chunk, it adds to c
  };

  Kind kind;
  GemmLaunch gemm;
  LiveTokens live;
  CrossEntropyJob loss;
};

// Only the sizes and dtypes of `logits` count.
bool suits_head_products(const GemmLaunch& logits, Multiplier multiplier, const Chip& chip);

Sm90Plan plan_head_product(const HeadProduct& product, const Chip& chip);

}  // namespace gpuops
