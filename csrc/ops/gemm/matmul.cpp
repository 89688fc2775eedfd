#include "ops/gemm/activation.h"
#include "ops/operators.h"
#include "ops/quantized/weight.h"

namespace gpuops {
namespace {

// An operand as a batch of matrices, seen from the result: `kept` is the dimension that the result
// keeps (-1 for a vector, which has none), and `summed` the one that is summed over.
struct Factor {
  const at::Tensor& tensor;
  int64_t kept, summed, batch_rank;

  Factor(const at::Tensor& operand, bool sums_last)
      : tensor(operand),
        kept(operand.dim() == 1 ? -1 : operand.dim() - (sums_last ? 2 : 1)),
        summed(operand.dim() == 1 ? 0 : operand.dim() - (sums_last ? 1 : 2)),
        batch_rank(std::max<int64_t>(operand.dim() - 2, 0)) {}

  bool is_vector() const { return kept < 0; }
  c10::SymIntArrayRef batch() const { return tensor.sym_sizes().slice(0, batch_rank); }

  // As [kept, summed].
  Matrix matrix() const {
    return {readable(tensor), is_vector() ? 0 : tensor.stride(kept), tensor.stride(summed)};
  }
};

bool is_one(const c10::SymInt& size) { return TORCH_GUARD_OR_FALSE(size.sym_eq(1)); }

Shape product_shape(const Call& call, const Factor& a, const Factor& b) {
  const auto operands = [&] {
    return c10::str("a has shape ", a.tensor.sym_sizes(), a.kept > a.summed ? ", transposed," : "",
                    " and b has shape ", b.tensor.sym_sizes(),
                    !b.is_vector() && b.kept < b.summed ? ", transposed" : "");
  };
  const c10::SymInt a_k = a.tensor.sym_size(a.summed), b_k = b.tensor.sym_size(b.summed);
  TORCH_SYM_CHECK(a_k.sym_eq(b_k), call, "the inner lengths must be equal, but are ", a_k, " and ",
                  b_k, ": ", operands());

  const bool a_leads = a.batch_rank >= b.batch_rank;
  const auto longer = (a_leads ? a : b).batch(), shorter = (a_leads ? b : a).batch();
  Shape shape(longer.begin(), longer.end());
  for (size_t d = 0; d < shorter.size(); ++d) {
    c10::SymInt& size = shape[d + longer.size() - shorter.size()];
    if (is_one(size)) {
      size = shorter[d];
    } else if (!is_one(shorter[d])) {
      TORCH_SYM_CHECK(size.sym_eq(shorter[d]), call, "batch dimensions must broadcast, but ",
                      operands());
    }
  }
  if (!a.is_vector()) shape.push_back(a.tensor.sym_size(a.kept));
  if (!b.is_vector()) shape.push_back(b.tensor.sym_size(b.kept));
  return shape;
}

void check_bias(const Call& call, const at::Tensor& bias, c10::SymIntArrayRef shape) {
  const auto mismatch = [&] {
    return c10::str(call, "bias must broadcast to the result's shape ", shape, ", but has shape ",
                    bias.sym_sizes());
  };
  const int64_t missing = static_cast<int64_t>(shape.size()) - bias.dim();
  TORCH_CHECK(missing >= 0, mismatch());
  for (int64_t d = 0; d < bias.dim(); ++d) {
    if (is_one(bias.sym_size(d))) continue;
    TORCH_SYM_CHECK(bias.sym_size(d).sym_eq(shape[d + missing]), mismatch());
  }
}

// 0 where `tensor` is broadcast, or has no such dimension.
int64_t broadcast_stride(const at::Tensor& tensor, int64_t dim) {
  return dim < 0 || tensor.size(dim) == 1 ? 0 : tensor.stride(dim);
}

Gemm describe(const Factor& a, const Factor& b, const at::Tensor& bias, const at::Tensor& result,
              Multiplier multiplier) {
  const int64_t batch_rank = std::max(a.batch_rank, b.batch_rank);
  const int64_t row_dim = a.is_vector() ? -1 : batch_rank;
  const int64_t column_dim = b.is_vector() ? -1 : result.dim() - 1;
  const auto in_bias = [&](int64_t dim) {
    return bias.defined() ? broadcast_stride(bias, dim - (result.dim() - bias.dim())) : 0;
  };
  const auto in_result = [&](int64_t dim) { return broadcast_stride(result, dim); };

  Gemm gemm{dtypes_of(a.tensor, result),
            a.is_vector() ? 1 : result.size(row_dim),
            b.is_vector() ? 1 : b.tensor.size(b.kept),
            a.tensor.size(a.summed),
            a.matrix(),
            b.matrix().transposed(),
            {bias.defined() ? readable(bias) : nullptr, in_bias(row_dim), in_bias(column_dim)},
            {writable(result), in_result(row_dim), in_result(column_dim)},
            {},
            multiplier == Multiplier::kInvariant};
  for (int64_t d = batch_rank - 1; d >= 0; --d) {
    add_outer_axis<4>(gemm.batch, {result.size(d),
                                   {broadcast_stride(a.tensor, d - (batch_rank - a.batch_rank)),
                                    broadcast_stride(b.tensor, d - (batch_rank - b.batch_rank)),
                                    in_bias(d), in_result(d)}});
  }
  simplify(gemm);
  return gemm;
}

at::Tensor transposed_view(const at::Tensor& matrices) {
  at::DimVector sizes(matrices.sizes()), strides(matrices.strides());
  std::swap(sizes.back(), sizes.end()[-2]);
  std::swap(strides.back(), strides.end()[-2]);
  return bare_view(matrices, sizes, strides);
}

void hand_to_aten(const Factor& a, const Factor& b, at::Tensor bias, at::Tensor result) {
  at::Tensor left = a.kept > a.summed ? transposed_view(a.tensor) : a.tensor;
  at::Tensor right = !b.is_vector() && b.kept < b.summed ? transposed_view(b.tensor) : b.tensor;
  if (b.is_vector()) {
    right = right.unsqueeze(1);
    result = result.unsqueeze(-1);
    if (bias.defined()) bias = bias.unsqueeze(-1);
  }
  if (a.is_vector()) {
    left = left.unsqueeze(0);
    result = result.unsqueeze(-2);
    if (bias.defined() && bias.dim() > 1) bias = bias.unsqueeze(-2);
  }
  multiply_with_aten(left, right, bias, result);
}

TensorPair multiply(const Call& call, Input a, const Weight& weight, OptionalInput maybe_bias,
                    bool transpose_a, bool transpose_b, Text activation_name,
                    bool keeps_preactivation) {
  const at::Tensor bias = or_absent(maybe_bias);
  at::Tensor b = weight.matrices;
  check_factor(call, "a", a, a);
  check_factor(call, "b", b, a);
  if (bias.defined()) check_factor(call, "bias", bias, a);
  TORCH_CHECK(a.dim() > 0 && b.dim() > 0, call,
              "both operands must have at least one dimension, but a has shape ", a.sym_sizes(),
              " and b has shape ", b.sym_sizes());
  const Multiplier multiplier = chosen_multiplier(call);

  const Factor left(a, !transpose_a), right(b, transpose_b);
  const Shape shape = product_shape(call, left, right);
  if (bias.defined()) check_bias(call, bias, shape);
  const Activation activation = parse_activation(call, activation_name);

  std::optional<Route> packed_route;
  // Expands a quantised weight, unless the kernels read it as it is.
  const auto prepare = [&](Input result) {
    Gemm gemm = describe(left, right, bias, result, multiplier);
    if (weight.is_packed() && b.dim() == 2)
      packed_route =
          packed_route_of(call, multiplier, gemm, {weight.packed(), transpose_b}, a.device());
    if (weight.is_packed() && !packed_route) {
      b = weight.expanded(call);
      gemm = describe(left, right, bias, result, multiplier);
    }
    return gemm;
  };
  const auto route_for = [&](const Gemm& gemm, const Fusion& fusion) {
    return packed_route ? *packed_route : route_of(call, multiplier, gemm, fusion, a.device());
  };
  const auto run = [&](const Gemm& gemm, const Fusion* fusion = nullptr) {
    if (packed_route)
      return call.kernels().run_packed(gemm, {weight.packed(), transpose_b},
                                       fusion ? *fusion : Fusion{}, a.device());
    fusion ? call.kernels().run_fused(gemm, *fusion, a.device())
           : call.kernels().run(gemm, a.device());
  };

  if (activation.is_none() && !keeps_preactivation) {
    at::Tensor result = call.result(shape, a.scalar_type(), a.device());
    if (call.has_data() && result.numel() > 0) {
      const Gemm gemm = prepare(result);
      route_for(gemm, {}) == Route::kAten ? hand_to_aten(left, right, bias, result) : run(gemm);
    }
    return {std::move(result), at::Tensor()};
  }

  TORCH_CHECK(!activation.is_gated || !right.is_vector(), call,
              "a gated activation needs a b with columns, but b has shape ", b.sym_sizes());
  Activated activated(call, activation, shape, a, keeps_preactivation);
  if (!call.has_data() || activated.target().numel() == 0) return activated.finish();
  const Gemm gemm = prepare(activated.target());
  const Fusion fusion = activated.fusion();
  const Route route = route_for(gemm, fusion);
  if (route == Route::kFused) {
    run(gemm, &fusion);
  } else {
    const at::Tensor product = activated.room_for_product(route == Route::kAten, gemm.n);
    route == Route::kAten ? hand_to_aten(left, right, bias, product)
                          : run(describe(left, right, bias, product, multiplier));
    activated.activate(product, gemm.n);
  }
  return activated.finish();
}

}  // namespace

at::Tensor Matmul::run(const Call& call, Input a, Input b, OptionalInput bias, bool transpose_a,
                       bool transpose_b, Text activation, OptionalInput scales, Text format) {
  const Weight weight(call, "b", b, scales, format, a);
  return std::get<0>(multiply(call, a, weight, bias, transpose_a, transpose_b, activation, false));
}

TensorPair MatmulForward::run(const Call& own, Input a, Input b, OptionalInput bias,
                              bool transpose_a, bool transpose_b, Text activation,
                              OptionalInput scales, Text format) {
  const Call call{kNameOf<Matmul>, own.backend};
  return multiply(call, a, Weight(call, "b", b, scales, format, a), bias, transpose_a, transpose_b,
                  activation, true);
}

}  // namespace gpuops
