#include "ops/loss/token_losses.h"

#include "ops/operators.h"
#include "ops/reduce/segments.h"

namespace gpuops {

TokenLosses::TokenLosses(const Call& call, Input rows, Input target, const c10::SymInt& classes,
                         Text reduction, const LossOptions& options)
    : call_(call), reduction_(reduction), options_(options) {
  TORCH_CHECK(reduction == "mean" || reduction == "sum" || reduction == "none", call,
              "reduction must be 'mean', 'sum' or 'none', not '", reduction, "'");
  call.check_operand("target", target, rows);
  check_index_dtype(call, "target", target);
  check_shape(call, "target", target, rows.sym_sizes().slice(0, rows.dim() - 1), "[...]");
  const c10::SymInt tokens = target.sym_numel();
  TORCH_CHECK(tokens.maybe_as_int().value_or(0) < kInt32Bound &&
                  classes.maybe_as_int().value_or(0) < kRowWidthBound,
              call, "there must be under 2^31 tokens and 2^28 classes, but there are ", tokens,
              " and ", classes);
  const at::ScalarType dtype = accumulator_dtype(rows);
  result = call.result(reduction == "none" ? target.sym_sizes() : c10::SymIntArrayRef(), dtype,
                       rows.device());
  if (!call.has_data()) return;
  targets = target.reshape(-1).to(at::kLong).contiguous();
  is_ignored = targets.eq(options.ignore_index);
  losses = reduction == "none" ? result.view(-1)
                               : temporary(call, targets.sizes(), dtype, rows.device());
}

void TokenLosses::check_gradient(Input gradient) const {
  if (!gradient.defined()) return;
  call_.check_operand("gradient", gradient, result);
  check_shape(call_, "gradient", gradient, result.sym_sizes());
}

at::Tensor TokenLosses::weights(Input gradient) const {
  at::Tensor each =
      gradient.defined() ? gradient.reshape(-1).to(result.dtype()) : result.new_ones({1});
  if (reduction_ == "mean") each = each.div(count());
  return each.expand(targets.sizes()).masked_fill(is_ignored, 0).contiguous();
}

CrossEntropyJob TokenLosses::describe(Input logits, Input some_targets, Input some_losses,
                                      Input gradient, Input weights) const {
  const bool has_gradient = gradient.defined() && gradient.numel() > 0;
  return {options_,
          *dtype_of(logits.scalar_type()),
          logits.size(0),
          logits.size(1),
          readable(logits),
          logits.stride(0),
          some_targets.const_data_ptr<int64_t>(),
          writable(some_losses),
          has_gradient ? writable(gradient) : nullptr,
          has_gradient ? gradient.stride(0) : 0,
          has_gradient ? readable(weights) : nullptr};
}

void TokenLosses::run(Input logits, Input gradient, Input weights) const {
  if (logits.size(0) > 0)
    call_.kernels().run(describe(logits, targets, losses, gradient, weights), logits.device());
}

at::Tensor TokenLosses::reduce() const {
  if (reduction_ == "none") return result;
  // The order of ATen's sum varies with the number of threads.
  const at::Tensor end = targets.new_full({1}, targets.size(0));
  result.copy_(GatherReduce::run(call_, losses, end, {}, {}, "sum", "raise", false).squeeze());
  return reduction_ == "mean" ? result.div_(count()) : result;
}

}  // namespace gpuops
