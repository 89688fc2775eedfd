// A head's products, a chunk of tokens at a time. A chunk's logits are turned into their own
// gradient, which two more products take at once. So there are three, as in eager mode.
#pragma once

#include "ops/loss/token_losses.h"
#include "plan/loss/head_product.h"

namespace gpuops {

// Of x, the weight and the bias.
struct HeadGradients {
  int64_t wanted;  // a bit for each
  at::ScalarType dtype;
  at::Tensor of[3];

  bool wants(int which) const { return wanted >> which & 1; }
};

// Each has a row or an item for each token, but for the number of those that count, which come
// first. `weights` is absent if no gradient is wanted. On a GPU, x is a copy that may be
// overwritten.
struct HeadTokens {
  at::Tensor x, targets, losses, weights, live;
};

class Head {
 public:
  // The tokens are the rows of x.
  Head(const Call& call, Input x, Input weight, Input bias);

  // Whether all logits take no more memory than a chunk of them and an unrounded gradient do.
  bool may_keep(bool has_weight_gradient) const;
  std::array<int64_t, 2> kept_shape() const { return {tokens_, pitch_ + totals_width_}; }

  // Makes the gradients that are wanted. `kept` is absent, or has kept_shape(): it gets the logits
  // if no gradient is wanted, and otherwise holds them.
  void run(const TokenLosses& losses, const HeadTokens& tokens, HeadGradients& found,
           Input kept) const;

 private:
  Gemm describe(Input a, Input b, Input bias, Input c) const;
  void multiply(Input a, Input b, Input bias, at::Tensor c) const;
  void accumulate(Input a, Input b, Input sums, bool is_first, int64_t slab_values) const;
  // These two leave out the bias's gradient. In the second, `room` ends with each row's totals.
  void run_chunk(const TokenLosses& losses, const HeadTokens& chunk, Input logits,
                 const HeadGradients& found, bool is_first) const;
  void run_fused_chunk(const TokenLosses& losses, const HeadTokens& chunk, Input room,
                       HeadGradients& found, int64_t first, bool has_logits) const;

  const Call& call_;
  const Multiplier multiplier_;
  const at::Tensor weight_, bias_;
  // A row of logits is followed by its totals. Both are counted in values.
  const int64_t tokens_, pitch_, totals_width_;
  int64_t chunk_tokens_;
  bool is_fused_;
};

}  // namespace gpuops
