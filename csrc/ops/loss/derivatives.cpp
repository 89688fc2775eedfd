// Derivatives of the losses.
#include <ATen/ops/empty.h>
#include <ATen/ops/mul.h>

#include "ops/decomposed.h"
#include "ops/operators.h"

namespace gpuops {
namespace {

// A gradient that forward made, times the loss's, rounded once. It may be as large as the weight,
// so no copy is made that can be spared.
at::Tensor scaled_and_rounded(Input sums, Input factor, at::ScalarType dtype) {
  if (!may_overwrite_saved({sums, factor})) return sums.mul(factor).to(dtype);
  // To write another dtype, a CPU would make a copy of its own.
  if (sums.is_cpu() || sums.scalar_type() == dtype) return sums.mul_(factor).to(dtype);
  at::Tensor rounded = sums.new_empty(sums.sizes(), dtype);
  return at::mul_out(rounded, sums, factor);
}

// Saved: x, weight, bias and the target, and then the logits, the three gradients, or nothing.
constexpr size_t kWithLogits = 5, kWithGradients = 7;

struct LinearCrossEntropyRule : Rule {
  static Gradients backward(Context* context, const Gradients& gradients) {
    const Gradients saved = context->get_saved_variables();
    auto& data = context->saved_data;
    Gradients found(3);
    int64_t wanted = 0;
    for (int i = 0; i < 3; ++i) wanted |= context->needs_input_grad(i) << i;
    // What forward has made has no derivatives.
    const bool are_made = saved.size() == kWithGradients && !at::GradMode::is_enabled();
    const auto make = [&](auto op, const auto&... logits) {
      std::tie(std::ignore, found[0], found[1], found[2]) =
          op(saved[0], saved[1], saved[3], if_present(saved[2]), data["reduction"].toStringView(),
             data["ignore_index"].toInt(), data["smoothing"].toDouble(), data["scale"].toDouble(),
             data["softcap"].toOptional<double>(), gradients[0], wanted, logits...);
    };
    if (saved.size() == kWithLogits && !at::GradMode::is_enabled() &&
        are_plain({gradients[0], saved[4]})) {
      const at::Tensor logits = may_overwrite_saved(saved[4]) ? saved[4] : saved[4].clone();
      below_autograd(make, dispatch<LinearCrossEntropyKeeping>, logits);
    } else if (!are_made) {
      make(dispatch<LinearCrossEntropyGradients>);
    }
    // Without a token, trainers divide by a count of zero, and the gradients must still be zeros.
    at::Tensor factor;
    if (are_made)
      factor = gradients[0].masked_fill(
          saved[3].to(at::kLong).eq(data["ignore_index"].toInt()).all(), 0);
    const at::ScalarType dtype = saved[0].scalar_type();
    for (int i = 0; i < 3; ++i) {
      found[i] = !(wanted >> i & 1) ? at::Tensor()
                 : are_made         ? scaled_and_rounded(saved[4 + i], factor, dtype)
                                    : found[i].to(dtype);
    }
    return found;
  }
};

struct CrossEntropyRule : Rule {
  static Gradients backward(Context* context, const Gradients& gradients) {
    const Gradients saved = context->get_saved_variables();
    return {dispatch<CrossEntropyBackward>(gradients[0], saved[0], saved[1],
                                           context->saved_data["reduction"].toStringView(),
                                           context->saved_data["ignore_index"].toInt())};
  }
};

}  // namespace

at::Tensor LinearCrossEntropy::differentiate(Input x, Input weight, Input target,
                                             OptionalInput bias, Text reduction,
                                             int64_t ignore_index, double smoothing, double scale,
                                             std::optional<double> softcap) {
  const auto arguments =
      std::tie(x, weight, target, bias, reduction, ignore_index, smoothing, scale, softcap);
  if (any_tensor(has_tangent, x, weight, bias))
    return std::apply([](const auto&... each) { return decomposed<LinearCrossEntropy>(each...); },
                      arguments);
  const Tensors inputs{x, weight, or_absent(bias)};
  Tensors saved{x, weight, inputs[2], target};
  int64_t wanted = 0;
  for (int i = 0; i < 3 && at::GradMode::is_enabled(); ++i)
    wanted |= needs_gradient(inputs[i]) << i;
  at::Tensor loss;
  std::apply(
      [&](const auto&... each) {
        at::Tensor made[3];
        if (wanted && x.is_cuda() && are_plain(saved)) {
          const at::Tensor logits = at::empty({0}, x.options());
          std::tie(loss, made[0], made[1], made[2]) = below_autograd(
              dispatch<LinearCrossEntropyKeeping>, each..., std::nullopt, wanted, logits);
          if (logits.numel() > 0) return saved.push_back(logits);
        } else if (wanted && reduction != "none") {
          std::tie(loss, made[0], made[1], made[2]) =
              below_autograd(dispatch<LinearCrossEntropyGradients>, each..., std::nullopt, wanted);
        } else {
          loss = below_autograd(dispatch<LinearCrossEntropy>, each...);
        }
        // Each token's own weight is not known before backward, which then makes the logits again.
        if (wanted && reduction != "none") saved.insert(saved.end(), made, made + 3);
      },
      arguments);
  record<LinearCrossEntropyRule>(inputs, loss, [&](Context& context) {
    context.save_for_backward(saved);
    context.saved_data["reduction"] = std::string(reduction);
    context.saved_data["ignore_index"] = ignore_index;
    context.saved_data["smoothing"] = smoothing;
    context.saved_data["scale"] = scale;
    context.saved_data["softcap"] = softcap;
  });
  return loss;
}

std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor>
LinearCrossEntropyGradients::differentiate(Input x, Input weight, Input target, OptionalInput bias,
                                           Text reduction, int64_t ignore_index, double smoothing,
                                           double scale, std::optional<double> softcap,
                                           OptionalInput gradient, int64_t wanted) {
  return differentiate_decomposed<LinearCrossEntropyGradients>(x, weight, target, bias, reduction,
                                                               ignore_index, smoothing, scale,
                                                               softcap, gradient, wanted);
}

at::Tensor CrossEntropy::differentiate(Input logits, Input target, Text reduction,
                                       int64_t ignore_index) {
  if (has_tangent(logits)) return decomposed<CrossEntropy>(logits, target, reduction, ignore_index);
  at::Tensor loss = below_autograd(dispatch<CrossEntropy>, logits, target, reduction, ignore_index);
  record<CrossEntropyRule>(logits, loss, [&](Context& context) {
    context.save_for_backward({logits, target});
    context.saved_data["reduction"] = std::string(reduction);
    context.saved_data["ignore_index"] = ignore_index;
  });
  return loss;
}

at::Tensor CrossEntropyBackward::differentiate(Input gradient, Input logits, Input target,
                                               Text reduction, int64_t ignore_index) {
  return differentiate_decomposed<CrossEntropyBackward>(gradient, logits, target, reduction,
                                                        ignore_index);
}

}  // namespace gpuops
