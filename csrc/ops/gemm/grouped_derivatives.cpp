// Derivatives of grouped_matmul and _grouped_outer, which are each other's backward.
#include "ops/operators.h"
#include "torch_compat/record.h"

namespace gpuops {
namespace {

// What both operators take beside their two factors, x and a second one.
struct Grouping {
  at::Tensor offsets;
  std::optional<at::Tensor> index;
  bool transposed;
  std::string mode;

  at::Tensor multiply(const at::Tensor& x, const at::Tensor& weight,
                      OptionalInput bias = {}) const {
    return dispatch<GroupedMatmul>(x, weight, offsets, index, bias, transposed, mode);
  }

  at::Tensor outer(const at::Tensor& x, const at::Tensor& y) const {
    return dispatch<GroupedOuter>(x, y, offsets, index, transposed, mode);
  }

  // The gradient of x, for either operator.
  at::Tensor spread(const at::Tensor& y, const at::Tensor& weight, const c10::SymInt& size) const {
    at::Tensor rows = dispatch<GroupedMatmul>(y, weight, offsets, {}, {}, !transposed, mode);
    return index ? dispatch<ScatterSum>(rows, *index, size, 0, 0, mode) : rows;
  }

  // The sum of each group's rows: the outer product with a single 1, picked for every row.
  at::Tensor sum_rows(const at::Tensor& y) const {
    const at::Tensor first = offsets.new_zeros({1}).expand_symint({y.sym_size(0)});
    return dispatch<GroupedOuter>(y.new_ones({1, 1}), y, offsets, first, false, "pad").squeeze(1);
  }

  // Each factor is kept only for the other's gradient.
  void save(Context& context, const at::Tensor& x, const at::Tensor& second) const {
    context.save_for_backward({second.requires_grad() ? x : at::Tensor(),
                               x.requires_grad() ? second : at::Tensor(), offsets,
                               index.value_or(at::Tensor())});
    context.saved_data["size"] = x.sym_size(0);
    context.saved_data["transposed"] = transposed;
    context.saved_data["mode"] = mode;
  }

  static Grouping load(Context& context, const Gradients& tensors) {
    return {tensors[2], tensors[3].defined() ? std::optional(tensors[3]) : std::nullopt,
            context.saved_data["transposed"].toBool(), context.saved_data["mode"].toStringRef()};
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
      inputs[2] = grouping.sum_rows(gradients[0]);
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

}  // namespace

at::Tensor GroupedMatmul::differentiate(Input x, Input weight, Input offsets, OptionalInput index,
                                        OptionalInput maybe_bias, bool transpose_weight,
                                        Text mode) {
  at::Tensor result = below_autograd(dispatch<GroupedMatmul>, x, weight, offsets, index, maybe_bias,
                                     transpose_weight, mode);
  const Grouping grouping{offsets, index, transpose_weight, std::string(mode)};
  const at::Tensor bias = maybe_bias.value_or(at::Tensor());
  record<GroupedMatmulBackward>({x, weight, bias}, result,
                                [&](Context& context) { grouping.save(context, x, weight); });

  at::Tensor tangent;
  if (has_tangent(x)) add_term(tangent, grouping.multiply(tangent_of(x), primal_of(weight)));
  if (has_tangent(weight)) add_term(tangent, grouping.multiply(primal_of(x), tangent_of(weight)));
  if (has_tangent(bias)) {
    // With K = 0, each row is its group's bias.
    add_term(tangent, grouping.multiply(primal_of(x).narrow(1, 0, 0),
                                        primal_of(weight).narrow(transpose_weight ? 2 : 1, 0, 0),
                                        tangent_of(bias)));
  }
  if (tangent.defined()) set_tangent(result, tangent);
  return result;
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
