// What the losses share: their targets, each token's weight in the result, and the reduction.
#pragma once

#include "ops/call.h"
#include "ops/operator.h"
#include "plan/loss/cross_entropy.h"

namespace gpuops {

class TokenLosses {
 public:
  // Checks the targets against `rows`, which is [..., width], and allocates the result.
  TokenLosses(const Call& call, Input rows, Input target, const c10::SymInt& classes,
              Text reduction, const LossOptions& options);

  // `gradient` is the result's, and may be absent.
  void check_gradient(Input gradient) const;

  // The rest is for a call that has data. These three have an item for each token.
  at::Tensor targets, is_ignored, losses;
  at::Tensor weights(Input gradient) const;

  // The kernel's job for some tokens. Each tensor has a row or an item for each, and `gradient` and
  // `weights` may be absent.
  CrossEntropyJob describe(Input logits, Input some_targets, Input some_losses, Input gradient,
                           Input weights) const;
  // Runs it on all.
  void run(Input logits, Input gradient, Input weights) const;

  // From `losses`.
  at::Tensor reduce() const;

  at::Tensor result;

 private:
  at::Tensor count() const { return is_ignored.logical_not().sum(); }

  const Call& call_;
  const Text reduction_;
  const LossOptions options_;
};

}  // namespace gpuops
