// Derivatives of matmul, which is its own backward.
#include <ATen/ExpandUtils.h>

#include <numeric>

#include "ops/gemm/activation_derivatives.h"

namespace gpuops {
namespace {

enum Operand { kLeft, kRight, kAddend };

// A matrix, or a batch of them, and whether it enters a product transposed.
struct Side {
  at::Tensor tensor;
  bool transposed;

  Side flipped() const { return {tensor, !transposed}; }
};

// The batch dimensions, of `rank` in all, along which an operand of this shape is broadcast.
at::DimVector broadcast_dims(c10::SymIntArrayRef shape, int64_t rank) {
  const int64_t missing = rank - std::max<int64_t>(shape.size() - 2, 0);
  at::DimVector dims;
  for (int64_t d = 0; d < rank; ++d) {
    if (d < missing || TORCH_GUARD_OR_FALSE(shape[d - missing].sym_eq(1))) dims.push_back(d);
  }
  return dims;
}

// As the left side of a product, joins batch dimensions `dims` to the summed one.
Side with_dims_summed(const Side& side, at::IntArrayRef dims, int64_t rank) {
  at::Tensor tensor = side.transposed ? side.tensor : side.tensor.mT();
  while (tensor.dim() < rank + 2) tensor = tensor.unsqueeze(0);
  const int64_t kept = rank - dims.size();
  at::DimVector places(dims.size());
  std::iota(places.begin(), places.end(), kept);
  return {(kept ? tensor.movedim(dims, places) : tensor).flatten(kept, -2), true};
}

// left @ right, as the gradient of an operand of this shape. Where that is broadcast, summing
// inside the product spares a result for every batch entry.
at::Tensor gradient_product(Side left, Side right, c10::SymIntArrayRef shape) {
  const int64_t rank = std::max(left.tensor.dim(), right.tensor.dim()) - 2;
  // A DTensor cannot flatten a dimension that is sharded unevenly, so its products are summed
  // after.
  const bool sums_after = shape.size() > 2 && is_eager_subclass(left.tensor);
  const at::DimVector summed = sums_after ? at::DimVector() : broadcast_dims(shape, rank);
  if (!summed.empty()) {
    left = with_dims_summed(left, summed, rank);
    right = with_dims_summed(right.flipped(), summed, rank).flipped();
  }
  at::Tensor product = dispatch<Matmul>(left.tensor, right.tensor, std::nullopt, left.transposed,
                                        right.transposed, "none", {}, "none");
  if (sums_after) return at::sum_to(product, shape);
  if (shape.size() == 1) return product.squeeze(0);
  for (const int64_t d : summed) {
    const int64_t own_dim = d - (rank + 2 - static_cast<int64_t>(shape.size()));
    if (own_dim >= 0) product = product.unsqueeze(own_dim);
  }
  return product;
}

struct MatmulBackward : Rule {
  static Gradients backward(Context* context, const Gradients& gradients) {
    auto& saved = context->saved_data;
    const Gradients factors = context->get_saved_variables();
    const auto a_shape = saved_sizes(*context, "a_shape"),
               b_shape = saved_sizes(*context, "b_shape");
    const bool a_is_vector = a_shape.size() == 1, b_is_vector = b_shape.size() == 1;
    // A vector counts as one row of a, or one row of a transposed b.
    const bool transpose_a = !a_is_vector && saved["transpose_a"].toBool();
    const bool transpose_b = b_is_vector || saved["transpose_b"].toBool();
    const auto as_matrix = [](const at::Tensor& t) { return t.dim() == 1 ? t.unsqueeze(0) : t; };
    Side result{gradients[0], false};
    if (b_is_vector) result.tensor = result.tensor.unsqueeze(-1);
    if (a_is_vector) result.tensor = result.tensor.unsqueeze(-2);

    const auto operand_gradient = [](const Side& left, const Side& right, bool transposed,
                                     c10::SymIntArrayRef shape) {
      return transposed ? gradient_product(right.flipped(), left.flipped(), shape)
                        : gradient_product(left, right, shape);
    };
    Gradients inputs(3);
    if (const at::Tensor& scales = factors[2];
        scales.defined() && context->needs_input_grad(kLeft)) {
      const at::Tensor product =
          dispatch<Matmul>(result.tensor, factors[kRight], std::nullopt, false, !transpose_b,
                           "none", scales, saved["format"].toStringView());
      inputs[kLeft] = at::sum_to(transpose_a ? product.mT() : product, a_shape);
    } else if (context->needs_input_grad(kLeft)) {
      const Side b{as_matrix(factors[kRight]), transpose_b};
      inputs[kLeft] = operand_gradient(result, b.flipped(), transpose_a, a_shape);
    }
    if (context->needs_input_grad(kRight)) {
      const Side a{as_matrix(factors[kLeft]), transpose_a};
      inputs[kRight] = operand_gradient(a.flipped(), result, transpose_b, b_shape);
    }
    if (context->needs_input_grad(kAddend)) {
      inputs[kAddend] = at::sum_to(gradients[0], saved_sizes(*context, "bias_shape"));
    }
    return inputs;
  }
};

void record_product(Input result, Input a, Input b, OptionalInput maybe_bias, bool transpose_a,
                    bool transpose_b, OptionalInput scales, Text format) {
  const at::Tensor bias = or_absent(maybe_bias);
  record<MatmulBackward>({a, b, bias}, result, [&](Context& context) {
    // Each factor is kept only for the other's gradient.
    context.save_for_backward({b.requires_grad() ? a : at::Tensor(),
                               a.requires_grad() ? b : at::Tensor(), or_absent(scales)});
    if (scales) context.saved_data["format"] = std::string(format);
    save_sizes(context, "a_shape", a.sym_sizes());
    save_sizes(context, "b_shape", b.sym_sizes());
    if (bias.defined()) save_sizes(context, "bias_shape", bias.sym_sizes());
    context.saved_data["transpose_a"] = transpose_a;
    context.saved_data["transpose_b"] = transpose_b;
  });

  // Each term of the tangent is the next one's bias.
  std::optional<at::Tensor> tangent;
  if (has_tangent(bias)) tangent = tangent_of(bias).expand_symint(result.sym_sizes()).clone();
  if (has_tangent(a)) {
    tangent = dispatch<Matmul>(tangent_of(a), scales ? b : primal_of(b), tangent, transpose_a,
                               transpose_b, "none", scales, format);
  }
  if (has_tangent(b)) {
    tangent = dispatch<Matmul>(primal_of(a), tangent_of(b), tangent, transpose_a, transpose_b,
                               "none", {}, "none");
  }
  if (tangent) set_tangent(result, *tangent);
}

}  // namespace

at::Tensor Matmul::differentiate(Input a, Input b, OptionalInput bias, bool transpose_a,
                                 bool transpose_b, Text activation, OptionalInput scales,
                                 Text format) {
  check_frozen(kNameOf<Matmul>, b, scales);
  if (activation != "none" && wants_derivative(a, b, bias))
    return std::get<0>(
        dispatch<MatmulForward>(a, b, bias, transpose_a, transpose_b, activation, scales, format));
  at::Tensor result = below_autograd(dispatch<Matmul>, a, b, bias, transpose_a, transpose_b,
                                     activation, scales, format);
  record_product(result, a, b, bias, transpose_a, transpose_b, scales, format);
  return result;
}

TensorPair MatmulForward::differentiate(Input a, Input b, OptionalInput bias, bool transpose_a,
                                        bool transpose_b, Text activation, OptionalInput scales,
                                        Text format) {
  check_frozen(kNameOf<Matmul>, b, scales);
  TensorPair both = below_autograd(dispatch<MatmulForward>, a, b, bias, transpose_a, transpose_b,
                                   activation, scales, format);
  const auto& [result, preactivation] = both;
  record_product(preactivation, a, b, bias, transpose_a, transpose_b, scales, format);
  record_activation(preactivation, result, activation);
  return both;
}

at::Tensor ActivationBackward::differentiate(Input gradient, Input preactivation, Text activation) {
  return differentiate_decomposed<ActivationBackward>(gradient, preactivation, activation);
}

}  // namespace gpuops
