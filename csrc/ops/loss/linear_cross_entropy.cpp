// The last product with its loss: its checks and results, and which tokens are multiplied.
#include <cmath>

#include "ops/gemm/multiplier.h"
#include "ops/index/indexing.h"
#include "ops/loss/head.h"
#include "ops/operators.h"
#include "plan/index/sort.h"

namespace gpuops {
namespace {

using LossResults = std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor>;

// float16 gradients of the logits are scaled up to so many bits, or most would round to zero.
constexpr int kFloat16GradientBits = 14;

LossOptions check_loss_options(const Call& call, int64_t ignore_index, double smoothing,
                               double scale, std::optional<double> softcap) {
  TORCH_CHECK(smoothing >= 0 && smoothing <= 1, call, "label_smoothing must be from 0 to 1, not ",
              smoothing);
  TORCH_CHECK(std::isfinite(scale), call, "logit_scale must be finite, not ", scale);
  TORCH_CHECK(!softcap || (*softcap > 0 && std::isfinite(*softcap)), call,
              "softcap must be None, or finite and above 0, not ", *softcap);
  return {ignore_index, smoothing, scale, softcap.value_or(0)};
}

void check_head(const Call& call, Input x, Input weight, Input bias) {
  check_factor(call, "x", x, x);
  check_factor(call, "weight", weight, x);
  if (bias.defined()) check_factor(call, "bias", bias, x);
  const auto mismatch = [&] {
    return c10::str(call, "x must be [..., H] and weight [V, H], but they have shapes ",
                    x.sym_sizes(), " and ", weight.sym_sizes());
  };
  TORCH_CHECK(x.dim() > 0 && weight.dim() == 2, mismatch());
  TORCH_SYM_CHECK(x.sym_size(-1).sym_eq(weight.sym_size(1)), mismatch());
  if (bias.defined()) check_shape(call, "bias", bias, {weight.sym_size(0)}, "[V]");
}

// Moves the tokens that count to the front, runs them, and moves their results back. A CPU leaves
// the others out. A GPU could not without waiting, so it clears their rows, which may hold NaN.
void run_live_tokens(const Call& call, const TokenLosses& tokens, const Head& head, Input x,
                     Input weights, HeadGradients& found, Input kept) {
  const int64_t count = x.size(0);
  const at::Tensor keys = tokens.is_ignored.to(at::kInt),
                   sorted = temporary(call, {2 * count + 1}, at::kInt, x.device());
  at::Tensor order = sorted.narrow(0, 0, count);
  const at::Tensor places = sorted.narrow(0, count, count), live = sorted.narrow(0, 2 * count, 1);
  call.kernels().run(SortJob{Indexing{keys, IndexMode::kPad, 0, 0}.indices(call, 1), count,
                             sizeof(int32_t), writable(order), writable(live), false,
                             order.mutable_data_ptr<int32_t>(), places.mutable_data_ptr<int32_t>()},
                     x.device());
  if (x.is_cpu()) order = order.narrow(0, 0, live.item<int32_t>());
  const bool moves = !x.is_cpu() || order.size(0) < count;
  const auto pick = [&](Input each, Input index) {
    return each.defined() && moves ? Gather::run(call, each, index, 0, 0, "pad") : each;
  };
  const at::Tensor losses = temporary(call, order.sizes(), tokens.losses.scalar_type(), x.device());
  head.run(tokens,
           {pick(x, x.is_cpu() ? order : order.masked_fill(pick(tokens.is_ignored, order), -1)),
            pick(tokens.targets, order), losses, pick(weights, order), live},
           found, kept);
  tokens.losses.copy_(pick(losses, places));
  found.of[0] = pick(found.of[0], places);
}

// `logits` is absent, but for LinearCrossEntropyKeeping.
LossResults run_loss(const Call& own, Input x, Input weight, Input target, OptionalInput maybe_bias,
                     Text reduction, int64_t ignore_index, double smoothing, double scale,
                     std::optional<double> softcap, OptionalInput gradient, int64_t wanted,
                     Input logits = {}) {
  const Call call{kNameOf<LinearCrossEntropy>, own.backend};
  const at::Tensor bias = or_absent(maybe_bias);
  check_head(call, x, weight, bias);
  chosen_multiplier(call);
  const TokenLosses tokens(call, x, target, weight.sym_size(0), reduction,
                           check_loss_options(call, ignore_index, smoothing, scale, softcap));
  tokens.check_gradient(or_absent(gradient));
  HeadGradients found{wanted & (bias.defined() ? 0b111 : 0b11), accumulator_dtype(x)};
  const auto finish = [&](Input loss) -> LossResults {
    const at::Tensor* const operands[] = {&x, &weight, &bias};
    for (int i = 0; i < 3; ++i) {
      const Shape shape = found.wants(i) ? Shape(operands[i]->sym_sizes()) : Shape{0};
      found.of[i] = found.of[i].defined() ? found.of[i].view_symint(shape)
                                          : call.result(shape, found.dtype, x.device());
    }
    return {loss, found.of[0], found.of[1], found.of[2]};
  };
  if (!call.has_data()) return finish(tokens.result);

  const at::Tensor rows = x.reshape({tokens.targets.size(0), x.size(-1)});
  const Head head(call, rows, weight, bias);
  const bool has_logits = logits.defined() && logits.numel() > 0;
  if (has_logits) {
    check_factor(call, "logits", logits, x);
    TORCH_CHECK(logits.is_contiguous() && logits.sizes().equals(head.kept_shape()), call,
                "logits must be those that forward kept");
    found.dtype = x.scalar_type();
  } else if (logits.defined()) {
    // Without a weight's gradient, forward's gradients are small.
    const bool keeps = (found.wants(1) || reduction == "none") && head.may_keep(found.wants(1));
    if (keeps) logits.set_(temporary(call, head.kept_shape(), x.scalar_type(), x.device()));
    if (keeps || reduction == "none") found.wanted = 0;
  }
  at::Tensor weights, unit;
  if (found.wanted) weights = tokens.weights(or_absent(gradient)).mul_(scale);
  if (found.wanted && x.dtype() == at::kHalf && rows.size(0) > 0 && !has_logits) {
    // A power of two, so that nothing is rounded twice.
    unit = weights.abs().amax().log2_().ceil_().sub_(kFloat16GradientBits).clamp_min_(-126).exp2_();
    weights.div_(unit);
  }
  run_live_tokens(call, tokens, head, rows, weights, found,
                  logits.defined() && logits.numel() > 0 ? logits : at::Tensor());
  for (const at::Tensor& each : found.of) {
    if (unit.defined() && each.defined()) each.mul_(unit);
  }
  return finish(tokens.reduce());
}

}  // namespace

LossResults LinearCrossEntropyGradients::run(const Call& call, Input x, Input weight, Input target,
                                             OptionalInput bias, Text reduction,
                                             int64_t ignore_index, double smoothing, double scale,
                                             std::optional<double> softcap, OptionalInput gradient,
                                             int64_t wanted) {
  return run_loss(call, x, weight, target, bias, reduction, ignore_index, smoothing, scale, softcap,
                  gradient, wanted);
}

LossResults LinearCrossEntropyKeeping::run(const Call& call, Input x, Input weight, Input target,
                                           OptionalInput bias, Text reduction, int64_t ignore_index,
                                           double smoothing, double scale,
                                           std::optional<double> softcap, OptionalInput gradient,
                                           int64_t wanted, Input logits) {
  return run_loss(call, x, weight, target, bias, reduction, ignore_index, smoothing, scale, softcap,
                  gradient, wanted, logits);
}

at::Tensor LinearCrossEntropy::run(const Call& call, Input x, Input weight, Input target,
                                   OptionalInput bias, Text reduction, int64_t ignore_index,
                                   double smoothing, double scale, std::optional<double> softcap) {
  return std::get<0>(run_loss(call, x, weight, target, bias, reduction, ignore_index, smoothing,
                              scale, softcap, {}, 0));
}

}  // namespace gpuops
