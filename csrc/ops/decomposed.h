// Derivatives for fused operators, from their decompositions. Such an operator needs no code of its
// own for forward mode, or for a gradient of its gradient.
#pragma once

#include "ops/operator.h"
#include "torch_compat/record.h"

namespace gpuops {

// Whether test() holds for any tensor among the arguments.
template <class... Arguments>
bool any_tensor(bool (*test)(const at::Tensor&), const Arguments&... arguments) {
  const auto holds = [test](const auto& argument) {
    using Argument = std::decay_t<decltype(argument)>;
    if constexpr (std::is_same_v<Argument, at::Tensor>) return test(argument);
    if constexpr (std::is_same_v<Argument, std::optional<at::Tensor>>)
      return argument && test(*argument);
    if constexpr (std::is_same_v<Argument, at::TensorList>)
      return std::any_of(argument.begin(), argument.end(), test);
    return false;
  };
  return (holds(arguments) || ...);
}

template <class... Arguments>
bool wants_derivative(const Arguments&... arguments) {
  return (at::GradMode::is_enabled() && any_tensor(needs_gradient, arguments...)) ||
         any_tensor(has_tangent, arguments...);
}

// Runs the operator's decomposition, which Python has registered as its kernel for vmap.
template <class Op, class... Arguments>
auto decomposed(const Arguments&... arguments) {
  static const auto op =
      c10::Dispatcher::singleton().findSchemaOrThrow(c10::str("gpuops::", kNameOf<Op>).c_str(), "");
  return call_kernel_at<decltype(dispatch<Op>(arguments...))>(
      op, c10::DispatchKey::FuncTorchBatched, arguments...);
}

// The fused kernels, unless a derivative is wanted.
template <class Op, class... Arguments>
auto differentiate_decomposed(const Arguments&... arguments) {
  return wants_derivative(arguments...) ? decomposed<Op>(arguments...)
                                        : below_autograd(dispatch<Op>, arguments...);
}

}  // namespace gpuops
