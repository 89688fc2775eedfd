// Derivatives of grouped_matmul and _grouped_outer, which are each other's backward.
#include "ops/gemm/activation_derivatives.h"
#include "ops/gemm/grouped_matmul.h"

namespace gpuops {
namespace {

// What both operators take beside their two factors, x and a second one.
struct Grouping {
  at::Tensor offsets;
  std::optional<at::Tensor> index;
  bool transposed;
  std::string mode;
  // Of a quantised weight.
  std::optional<at::Tensor> scales = {};
  std::string format = "none";

  at::Tensor multiply(const at::Tensor& x, const at::Tensor& weight,
                      OptionalInput bias = {}) const {
    return dispatch<GroupedMatmul>(x, weight, offsets, index, bias, transposed, mode, "none",
                                   scales, format);
  }

  at::Tensor outer(const at::Tensor& x, const at::Tensor& y) const {
    return dispatch<GroupedOuter>(x, y, offsets, index, transposed, mode);
  }

  // The gradient of x, for either operator.
  at::Tensor spread(const at::Tensor& y, const at::Tensor& weight, const c10::SymInt& size) const {
    at::Tensor rows = dispatch<GroupedMatmul>(y, weight, offsets, {}, {}, !transposed, mode, "none",
                                              scales, format);
    return index ? dispatch<ScatterSum>(rows, *index, size, 0, 0, mode) : rows;
  }

  // Each factor is kept only for the other's gradient.
  void save(Context& context, const at::Tensor& x, const at::Tensor& second) const {
    context.save_for_backward({second.requires_grad() ? x : at::Tensor(),
                               x.requires_grad() ? second : at::Tensor(), offsets, or_absent(index),
                               or_absent(scales)});
    context.saved_data["size"] = x.sym_size(0);
    context.saved_data["transposed"] = transposed;
    context.saved_data["mode"] = mode;
    context.saved_data["format"] = format;
  }

  static Grouping load(Context& context, const Gradients& tensors) {
    return {tensors[2],
            if_present(tensors[3]),
            context.saved_data["transposed"].toBool(),
            context.saved_data["mode"].toStringRef(),
            if_present(tensors[4]),
            context.saved_data["format"].toStringRef()};
  }
};

struct GroupedMatmulBackward : Rule {
  static Gradients backward(Context* context, const Gradients& gradients) {
    const Gradients saved = context->get_saved_variables();
    const Grouping grouping = Grouping::load(*context, saved);
    Gradients inputs(3);
    if (context->needs_input_grad(0)) {
      inputs[0] = grouping.spread(gradients[0], saved[1], context->saved_data["size"].toSymInt());
    }
    if (context->needs_input_grad(1)) inputs[1] = grouping.outer(saved[0], gradients[0]);
    if (context->needs_input_grad(2)) {
      inputs[2] = sum_group_rows(gradients[0], grouping.offsets);
    }
    return inputs;
  }
};

struct GroupedOuterBackward : Rule {
  static Gradients backward(Context* context, const Gradients& gradients) {
    const Gradients saved = context->get_saved_variables();
    const Grouping grouping = Grouping::load(*context, saved);
    Gradients inputs(2);
    if (context->needs_input_grad(0)) {
      inputs[0] = grouping.spread(saved[1], gradients[0], context->saved_data["size"].toSymInt());
    }
    if (context->needs_input_grad(1)) inputs[1] = grouping.multiply(saved[0], gradients[0]);
    return inputs;
  }
};

void add_term(at::Tensor& sum, const at::Tensor& term) {
  sum = sum.defined() ? sum.add(term) : term;
}

void record_groups(Input result, const Grouping& grouping, Input x, Input weight,
                   OptionalInput maybe_bias) {
  const at::Tensor bias = or_absent(maybe_bias);
  record<GroupedMatmulBackward>({x, weight, bias}, result,
                                [&](Context& context) { grouping.save(context, x, weight); });

  at::Tensor tangent;
  if (has_tangent(x))
    add_term(tangent,
             grouping.multiply(tangent_of(x), grouping.scales ? weight : primal_of(weight)));
  if (has_tangent(weight)) add_term(tangent, grouping.multiply(primal_of(x), tangent_of(weight)));
  if (has_tangent(bias)) {
    // With K = 0, each row is its group's bias.
    const Grouping plain{grouping.offsets, grouping.index, false, grouping.mode};
    add_term(tangent,
             plain.multiply(primal_of(x).narrow(1, 0, 0),
                            primal_of(bias).unsqueeze(1).narrow(1, 0, 0), tangent_of(bias)));
  }
  if (tangent.defined()) set_tangent(result, tangent);
}

}  // namespace

at::Tensor GroupedMatmul::differentiate(Input x, Input weight, Input offsets, OptionalInput index,
                                        OptionalInput bias, bool transposed, Text mode,
                                        Text activation, OptionalInput scales, Text format) {
  check_frozen(kNameOf<GroupedMatmul>, weight, scales);
  if (activation != "none" && wants_derivative(x, weight, bias)) {
    return std::get<0>(dispatch<GroupedMatmulForward>(x, weight, offsets, index, bias, transposed,
                                                      mode, activation, scales, format));
  }
  at::Tensor result = below_autograd(dispatch<GroupedMatmul>, x, weight, offsets, index, bias,
                                     transposed, mode, activation, scales, format);
  record_groups(result,
                {offsets, index, transposed, std::string(mode), scales, std::string(format)}, x,
                weight, bias);
  return result;
}

TensorPair GroupedMatmulForward::differentiate(Input x, Input weight, Input offsets,
                                               OptionalInput index, OptionalInput bias,
                                               bool transposed, Text mode, Text activation,
                                               OptionalInput scales, Text format) {
  check_frozen(kNameOf<GroupedMatmul>, weight, scales);
  TensorPair both = below_autograd(dispatch<GroupedMatmulForward>, x, weight, offsets, index, bias,
                                   transposed, mode, activation, scales, format);
  const auto& [result, preactivation] = both;
  record_groups(preactivation,
                {offsets, index, transposed, std::string(mode), scales, std::string(format)}, x,
                weight, bias);
  record_activation(preactivation, result, activation);
  return both;
}

at::Tensor GroupedOuter::differentiate(Input x, Input y, Input offsets, OptionalInput index,
                                       bool transpose, Text mode) {
  at::Tensor result = below_autograd(dispatch<GroupedOuter>, x, y, offsets, index, transpose, mode);
  const Grouping grouping{offsets, index, transpose, std::string(mode)};
  record<GroupedOuterBackward>({x, y}, result,
                               [&](Context& context) { grouping.save(context, x, y); });

  at::Tensor tangent;
  if (has_tangent(x)) add_term(tangent, grouping.outer(tangent_of(x), primal_of(y)));
  if (has_tangent(y)) add_term(tangent, grouping.outer(primal_of(x), tangent_of(y)));
  if (tangent.defined()) set_tangent(result, tangent);
  return result;
}

}  // namespace gpuops
