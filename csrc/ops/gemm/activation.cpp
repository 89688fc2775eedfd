#include "ops/gemm/activation.h"

#include "ops/operators.h"

namespace gpuops {
namespace {

Shape activated_shape(const Call& call, c10::SymIntArrayRef shape, Activation activation) {
  Shape activated(shape.begin(), shape.end());
  if (!activation.is_gated) return activated;
  const auto mismatch = [&] {
    return c10::str(
        call, "a gated activation needs an even number of columns, but the product has shape ",
        shape);
  };
  TORCH_CHECK(!shape.empty(), mismatch());
  TORCH_SYM_CHECK((shape.back() % 2).sym_eq(0), mismatch());
  activated.back() = shape.back() / 2;
  return activated;
}

// Our kernels write an unrounded result in pairs.
int64_t pitch_of(at::ScalarType product, at::ScalarType result, int64_t columns) {
  return product == result ? columns : partial_pitch(columns);
}

}  // namespace

Activation parse_activation(const Call& call, Text name) {
  using F = ActivationFunction;
  constexpr std::pair<Text, Activation> kNamed[] = {{"none", {}},
                                                    {"relu", {F::kRelu}},
                                                    {"relu2", {F::kRelu2}},
                                                    {"gelu", {F::kGelu}},
                                                    {"gelu_tanh", {F::kGeluTanh}},
                                                    {"silu", {F::kSilu}},
                                                    {"swiglu", {F::kSilu, true}},
                                                    {"geglu_tanh", {F::kGeluTanh, true}}};
  for (const auto& [known, activation] : kNamed) {
    if (known == name) return activation;
  }
  TORCH_CHECK(false, call,
              "activation must be 'none', 'relu', 'relu2', 'gelu', 'gelu_tanh', 'silu', 'swiglu'",
              call.op == kNameOf<Moe> ? ", 'swiglu_oai'" : "", " or 'geglu_tanh', not '", name,
              "'");
}

Activation parse_gate(const Call& call, Text name, std::optional<double> limit) {
  Activation gate = name == "swiglu_oai" ? Activation{ActivationFunction::kSwishOai, true}
                                         : parse_activation(call, name);
  if (!limit) return gate;
  TORCH_CHECK(gate.is_gated, call, "limit needs a gated activation, not '", name, "'");
  TORCH_CHECK(*limit > 0, call, "limit must be None or above 0, not ", *limit);
  gate.limit = *limit;
  return gate;
}

Activated::Activated(const Call& call, Activation activation, c10::SymIntArrayRef shape, Input like,
                     bool keeps_preactivation)
    : call_(call), activation_(activation), shape_(shape) {
  const at::ScalarType dtype = like.scalar_type();
  target_ = result_ = call.result(activated_shape(call, shape, activation), dtype, like.device());
  if (keeps_preactivation) preactivation_ = call.result(shape, dtype, like.device());
  if (call.has_data() && !result_.is_contiguous())
    target_ = temporary(call, result_.sizes(), dtype, like.device());
}

Fusion Activated::fusion() const {
  return {activation_, preactivation_.defined() ? writable(preactivation_) : nullptr};
}

at::Tensor Activated::room_for_product(bool is_for_aten, int64_t columns) const {
  const at::ScalarType own = target_.scalar_type();
  const at::ScalarType dtype = is_for_aten || own == at::kDouble ? own : at::kFloat;
  if (dtype == own && preactivation_.defined()) return preactivation_;
  if (dtype == own && !activation_.is_gated) return target_;
  const at::IntArrayRef shape = C10_AS_INTARRAYREF_SLOW(shape_);
  const int64_t pitch = pitch_of(dtype, own, columns);
  if (pitch == columns) return temporary(call_, shape, dtype, target_.device());
  return temporary(call_, {c10::multiply_integers(shape) / columns, pitch}, dtype, target_.device())
      .narrow(1, 0, columns)
      .view(shape);
}

void Activated::activate(Input product, int64_t columns) const {
  const bool copies = preactivation_.defined() && !preactivation_.is_same(product);
  call_.kernels().run(ActivationJob{activation_, *dtype_of(target_.scalar_type()),
                                    product.numel() / columns, columns / activation_.halves(),
                                    readable(product), *dtype_of(product.scalar_type()),
                                    pitch_of(product.scalar_type(), target_.scalar_type(), columns),
                                    writable(target_), copies ? writable(preactivation_) : nullptr},
                      target_.device());
}

TensorPair Activated::finish() {
  if (!target_.is_same(result_)) result_.copy_(target_);
  return {std::move(result_), std::move(preactivation_)};
}

at::Tensor ActivationBackward::run(const Call& call, Input gradient, Input preactivation,
                                   Text name) {
  check_factor(call, "gradient", gradient, gradient);
  check_factor(call, "preactivation", preactivation, gradient);
  const Activation activation = parse_activation(call, name);
  check_shape(call, "gradient", gradient,
              activated_shape(call, preactivation.sym_sizes(), activation));
  at::Tensor result =
      call.result(preactivation.sym_sizes(), gradient.scalar_type(), gradient.device());
  if (!call.has_data() || result.numel() == 0) return result;

  const at::Tensor rows = gradient.contiguous(), inputs = preactivation.contiguous();
  const int64_t width = rows.dim() > 0 ? rows.size(-1) : 1;
  call.kernels().run(ActivationGradientJob{activation,
                                           *dtype_of(rows.scalar_type()),
                                           rows.numel() / width,
                                           width,
                                           readable(rows),
                                           {readable(inputs), writable(result)}},
                     rows.device());
  return result;
}

}  // namespace gpuops
