// moe's derivatives. Backward keeps neither the activation nor the experts' outputs. The product of
// the gradient with `down` rebuilds the first in its epilogue, and the routing weights' gradient is
// the dot product of those two.
#include "ops/decomposed.h"
#include "ops/moe/layer.h"

namespace gpuops {
namespace {

enum MoeInput { kX, kUp, kDown, kWeights, kUpBias, kDownBias, kMoeInputs };

struct MoeRule : Rule {
  static Gradients backward(Context* context, const Gradients& gradients) {
    const Gradients saved = context->get_saved_variables();
    const auto optional = [&](int i) {
      return saved[i].defined() ? std::optional(saved[i]) : std::nullopt;
    };
    int64_t wanted = 0;
    for (int i = 0; i < kMoeInputs; ++i) wanted |= int64_t{context->needs_input_grad(i)} << i;
    Gradients inputs = std::apply(
        [](auto... each) { return Gradients{each...}; },
        dispatch<MoeBackward>(
            gradients[0], saved[kX], saved[kUp], saved[kDown], saved[kWeights], optional(kUpBias),
            optional(kDownBias), saved[kMoeInputs], saved[kMoeInputs + 1], saved[kMoeInputs + 2],
            context->saved_data["transposed"].toBool(),
            context->saved_data["activation"].toStringView(), wanted,
            context->saved_data["limit"].toOptional<double>(), optional(kMoeInputs + 3),
            optional(kMoeInputs + 4), context->saved_data["format"].toStringView()));
    for (int i = 0; i < kMoeInputs; ++i) {
      if (!(wanted >> i & 1)) inputs[i].reset();
    }
    return inputs;
  }
};

// Fills in the gradients that are wanted.
void differentiate_layer(at::Tensor (&grads)[kMoeInputs], const ExpertLayer& layer, Input gradient,
                         Input preactivation, Input routes, Input offsets, int64_t wanted) {
  const Call& call = layer.call;
  const auto wants = [wanted](MoeInput input) { return wanted >> input & 1; };
  const auto pick = [&](Input values, RouteRow row) {
    return Gather::run(call, values, routes[row], 0, 0, "pad");
  };
  const auto outer = [&](const GroupedRows& rows, Input y, bool transposed) {
    const auto index = rows.index.defined() ? std::optional(rows.index) : std::nullopt;
    return GroupedOuter::run(call, rows.x, y, offsets, index, transposed, rows.mode);
  };
  const at::ScalarType dtype = gradient.scalar_type(),
                       accumulator = dtype == at::kDouble ? dtype : at::kFloat;
  const at::Device device = gradient.device();
  const int64_t count = routes.size(1), inner = layer.inner_width().expect_int();
  const at::Tensor scales = pick(layer.expert_weights.flatten().to(accumulator), kOrder);
  const at::Tensor grad_preactivation = temporary(call, preactivation.sizes(), dtype, device);
  {
    const SortedRows rows(call, gradient, routes, offsets, 2 * inner);
    const at::Tensor scaled = temporary(call, {count, inner}, dtype, device);
    const at::Tensor dots =
        temporary(call, {count, ceil_div(inner, kDotSpan)}, accumulator, device);
    multiply_groups_into_gradient(call, {rows.get(), layer.down, {}, !layer.transposed},
                                  layer.activation,
                                  {readable(preactivation), writable(grad_preactivation),
                                   readable(scales), writable(scaled), writable(dots)});
    if (wants(kDown)) grads[kDown] = outer(rows.get(), scaled, !layer.transposed);
    if (wants(kDownBias))
      grads[kDownBias] = outer(rows.get(), scales.to(dtype).unsqueeze(1), false).squeeze(2);
    if (wants(kWeights)) {
      at::Tensor sums = pick(dots, kInverseOrder).sum(1);
      if (layer.down_bias.defined()) {
        const at::Tensor columns = layer.down_bias.unsqueeze(1);
        sums +=
            pick(std::get<0>(multiply_groups(call, {rows.get(), columns, {}, true})), kInverseOrder)
                .squeeze(1);
      }
      grads[kWeights] =
          sums.view(layer.expert_weights.sizes()).to(layer.expert_weights.scalar_type());
    }
  }
  if (wants(kUp)) {
    const SortedRows rows(call, layer.x, routes, offsets, preactivation.size(1));
    grads[kUp] = outer(rows.get(), grad_preactivation, layer.transposed);
  }
  if (wants(kUpBias)) grads[kUpBias] = sum_group_rows(grad_preactivation, offsets);
  if (wants(kX)) {
    const GroupedProduct product{
        {grad_preactivation, offsets, {}, "pad"}, layer.up, {}, !layer.transposed};
    grads[kX] = temporary(call, layer.x.sizes(), dtype, device);
    layer.combine(grads[kX], std::get<0>(multiply_groups(call, product)),
                  route_data(routes, kInverseOrder), false);
  }
}

}  // namespace

MoeGradients MoeBackward::run(const Call& own, Input gradient, Input x, Input up, Input down,
                              Input weights, OptionalInput up_bias, OptionalInput down_bias,
                              Input preactivation, Input routes, Input offsets, bool transposed,
                              Text activation, int64_t wanted, std::optional<double> limit,
                              OptionalInput up_scales, OptionalInput down_scales, Text format) {
  const ExpertLayer layer(own.backend, x, up, down, weights, up_bias, down_bias,
                          {transposed, activation, limit, up_scales, down_scales, format});
  const Call& call = layer.call;
  check_factor(call, "gradient", gradient, x);
  check_factor(call, "preactivation", preactivation, x);
  call.check_operand("routes", routes, x);
  TORCH_CHECK(routes.scalar_type() == at::kInt, call, "routes must be int32");
  check_shape(call, "gradient", gradient, x.sym_sizes());
  check_shape(call, "preactivation", preactivation,
              {weights.sym_numel(), layer.preactivation_width()});
  check_shape(call, "routes", routes, {3, weights.sym_numel()});

  const at::Tensor inputs[] = {x, up, down, weights, layer.up_bias, layer.down_bias};
  at::Tensor grads[kMoeInputs];
  for (int i = 0; i < kMoeInputs; ++i) wanted &= ~(int64_t{!inputs[i].defined()} << i);
  if (layer.up.is_packed()) wanted &= ~(1 << kUp | 1 << kDown);
  if (call.has_data())
    differentiate_layer(grads, layer, gradient, preactivation.contiguous(), routes.contiguous(),
                        offsets, wanted);
  for (int i = 0; i < kMoeInputs; ++i) {
    if (grads[i].defined()) continue;
    grads[i] = wanted >> i & 1
                   ? call.result(inputs[i].sym_sizes(), inputs[i].scalar_type(), x.device())
                   : call.result({c10::SymInt(0)}, x.scalar_type(), x.device());
  }
  return {grads[kX], grads[kUp], grads[kDown], grads[kWeights], grads[kUpBias], grads[kDownBias]};
}

MoeGradients MoeBackward::differentiate(Input gradient, Input x, Input up, Input down,
                                        Input weights, OptionalInput up_bias,
                                        OptionalInput down_bias, Input preactivation, Input routes,
                                        Input offsets, bool transposed, Text activation,
                                        int64_t wanted, std::optional<double> limit,
                                        OptionalInput up_scales, OptionalInput down_scales,
                                        Text format) {
  return differentiate_decomposed<MoeBackward>(
      gradient, x, up, down, weights, up_bias, down_bias, preactivation, routes, offsets,
      transposed, activation, wanted, limit, up_scales, down_scales, format);
}

at::Tensor Moe::differentiate(Input x, Input up, Input down, Input ids, Input weights,
                              OptionalInput up_bias, OptionalInput down_bias, bool transposed,
                              Text activation, std::optional<double> limit, OptionalInput up_scales,
                              OptionalInput down_scales, Text format) {
  check_frozen(kNameOf<Moe>, up, up_scales), check_frozen(kNameOf<Moe>, down, down_scales);
  if (wants_derivative(x, up, down, weights, up_bias, down_bias)) {
    return std::get<0>(dispatch<MoeForward>(x, up, down, ids, weights, up_bias, down_bias,
                                            transposed, activation, limit, up_scales, down_scales,
                                            format));
  }
  return below_autograd(dispatch<Moe>, x, up, down, ids, weights, up_bias, down_bias, transposed,
                        activation, limit, up_scales, down_scales, format);
}

MoeSaved MoeForward::differentiate(Input x, Input up, Input down, Input ids, Input weights,
                                   OptionalInput up_bias, OptionalInput down_bias, bool transposed,
                                   Text activation, std::optional<double> limit,
                                   OptionalInput up_scales, OptionalInput down_scales,
                                   Text format) {
  check_frozen(kNameOf<Moe>, up, up_scales), check_frozen(kNameOf<Moe>, down, down_scales);
  if (any_tensor(has_tangent, x, up, down, weights, up_bias, down_bias))
    return decomposed<MoeForward>(x, up, down, ids, weights, up_bias, down_bias, transposed,
                                  activation, limit, up_scales, down_scales, format);
  MoeSaved saved =
      below_autograd(dispatch<MoeForward>, x, up, down, ids, weights, up_bias, down_bias,
                     transposed, activation, limit, up_scales, down_scales, format);
  Gradients inputs{x, up, down, weights, or_absent(up_bias), or_absent(down_bias)};
  record<MoeRule>(inputs, std::get<0>(saved), [&](Context& context) {
    Gradients kept = inputs;
    kept.insert(kept.end(), {std::get<1>(saved), std::get<2>(saved), std::get<3>(saved),
                             or_absent(up_scales), or_absent(down_scales)});
    context.save_for_backward(std::move(kept));
    context.saved_data["transposed"] = transposed;
    context.saved_data["activation"] = std::string(activation);
    context.saved_data["limit"] = limit;
    context.saved_data["format"] = std::string(format);
  });
  return saved;
}

}  // namespace gpuops
