#include "ops/moe/layer.h"

namespace gpuops {

ExpertLayer::ExpertLayer(const Backend& backend, Input x, Input given_up, Input given_down,
                         Input expert_weights, OptionalInput up_bias, OptionalInput down_bias,
                         const ExpertOptions& options)
    : call{kNameOf<Moe>, backend},
      x(x),
      expert_weights(expert_weights),
      up(call, "up", given_up, options.up_scales, options.format, x),
      down(call, "down", given_down, options.down_scales, options.format, x),
      up_bias(or_absent(up_bias)),
      down_bias(or_absent(down_bias)),
      transposed(options.transposed),
      activation(parse_gate(call, options.activation, options.limit)) {
  const at::Tensor &up = this->up.matrices, &down = this->down.matrices;
  check_factor(call, "x", x, x);
  check_factor(call, "up", up, x);
  check_factor(call, "down", down, x);
  call.check_operand("expert_weights", expert_weights, x);
  TORCH_CHECK(x.dim() == 2, call, "x must be [T, H], but has shape ", x.sym_sizes());
  TORCH_CHECK(up.dim() == 3 && down.dim() == 3, call,
              "up and down must hold a matrix for each expert, but have shapes ", up.sym_sizes(),
              " and ", down.sym_sizes());
  const c10::SymInt e = experts(), h = x.sym_size(1), i = inner_width(), n = preactivation_width();
  const bool is_gated = this->activation.is_gated;
  if (transposed) {
    check_shape(call, "down", down, {e, h, i}, "[E, H, I]");
    check_shape(call, "up", up, {e, n, h}, is_gated ? "[E, 2I, H]" : "[E, I, H]");
  } else {
    check_shape(call, "down", down, {e, i, h}, "[E, I, H]");
    check_shape(call, "up", up, {e, h, n}, is_gated ? "[E, H, 2I]" : "[E, H, I]");
  }
  const auto check_bias = [&](const char* name, Input bias, const c10::SymInt& width,
                              const char* layout) {
    if (!bias.defined()) return;
    check_factor(call, name, bias, x);
    check_shape(call, name, bias, {e, width}, layout);
  };
  check_bias("up_bias", this->up_bias, n, is_gated ? "[E, 2I]" : "[E, I]");
  check_bias("down_bias", this->down_bias, h, "[E, H]");

  const at::ScalarType dtype = expert_weights.scalar_type();
  TORCH_CHECK(dtype == x.scalar_type() || dtype == at::kFloat, call,
              "expert_weights must be float32 or have the dtype of x, but is ", name_of(dtype),
              " where x is ", name_of(x.scalar_type()));
  TORCH_CHECK(expert_weights.dim() == 2, call, "expert_weights must be [T, k], but has shape ",
              expert_weights.sym_sizes());
  check_shape(call, "expert_weights", expert_weights, {x.sym_size(0), expert_weights.sym_size(1)},
              "[T, k]");
  const c10::SymInt assignments = expert_weights.sym_numel();
  TORCH_CHECK(assignments.maybe_as_int().value_or(0) < kInt32Bound, call,
              "T k must be under 2^31, but is ", assignments);
  TORCH_CHECK(e.maybe_as_int().value_or(0) < kInt32Bound, call, "E must be under 2^31, but is ", e);
}

void ExpertLayer::combine(Input result, Input rows, const int32_t* inverse_order,
                          bool is_weighted) const {
  if (result.numel() == 0) return;
  const at::Tensor weights = expert_weights.contiguous();
  call.kernels().run(
      CombineJob{*dtype_of(x.scalar_type()), x.size(0), weights.size(1), x.size(1), readable(rows),
                 inverse_order, is_weighted ? readable(weights) : nullptr,
                 weights.scalar_type() == at::kFloat, writable(result)},
      x.device());
}

SortedRows::SortedRows(const Call& call, Input values, Input routes, Input offsets, int64_t uses)
    : values_(values),
      index_(bare_view(routes, {routes.size(1)}, {1}, kTokens * routes.size(1))),
      offsets_(offsets) {
  // On a GPU, gathering inside a product slows it by about a twentieth. From here on, that is more
  // than a copy of the rows takes.
  constexpr int64_t kMinStoredUses = 4096;
  if (values.is_cpu() || uses < kMinStoredUses) return;
  values_ = Gather::run(call, values, index_, 0, 0, "pad");
  index_.reset();
}

}  // namespace gpuops
