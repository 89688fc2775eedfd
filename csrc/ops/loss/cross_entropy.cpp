// The loss of logits that exist already, and its gradient.
#include "ops/gemm/multiplier.h"
#include "ops/loss/token_losses.h"
#include "ops/operators.h"
#include "ops/reduce/segments.h"

namespace gpuops {
namespace {

TokenLosses losses_of_logits(const Call& call, Input logits, Input target, Text reduction,
                             int64_t ignore_index) {
  check_factor(call, "logits", logits, logits);
  TORCH_CHECK(logits.dim() > 0, call, "logits must be [..., classes], but have no dimension");
  return {call, logits, target, logits.sym_size(-1), reduction, {ignore_index}};
}

at::Tensor by_token(Input logits, const TokenLosses& tokens) {
  return with_dense_rows(logits.reshape({tokens.targets.size(0), logits.size(-1)}));
}

}  // namespace

at::Tensor CrossEntropy::run(const Call& call, Input logits, Input target, Text reduction,
                             int64_t ignore_index) {
  const TokenLosses tokens = losses_of_logits(call, logits, target, reduction, ignore_index);
  if (!call.has_data()) return tokens.result;
  tokens.run(by_token(logits, tokens), {}, {});
  return tokens.reduce();
}

at::Tensor CrossEntropyBackward::run(const Call& call, Input gradient, Input logits, Input target,
                                     Text reduction, int64_t ignore_index) {
  const TokenLosses tokens = losses_of_logits(call, logits, target, reduction, ignore_index);
  tokens.check_gradient(gradient);
  at::Tensor result = call.result(logits.sym_sizes(), logits.scalar_type(), logits.device());
  if (!call.has_data()) return result;
  tokens.run(by_token(logits, tokens), by_token(result, tokens), tokens.weights(gradient));
  return result;
}

}  // namespace gpuops
