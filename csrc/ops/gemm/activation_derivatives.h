#pragma once

#include "ops/decomposed.h"
#include "ops/operators.h"

namespace gpuops {

struct ActivationRule : Rule {
  static Gradients backward(Context* context, const Gradients& gradients) {
    return {dispatch<ActivationBackward>(gradients[0], context->get_saved_variables()[0],
                                         context->saved_data["activation"].toStringView())};
  }
};

// Once the pre-activation has the product's derivatives, gives the result those of the activation.
inline void record_activation(Input preactivation, Input result, Text activation) {
  record<ActivationRule>(preactivation, result, [&](Context& context) {
    context.save_for_backward({preactivation});
    context.saved_data["activation"] = std::string(activation);
  });
  if (!has_tangent(preactivation)) return;
  const at::Tensor ones = result.new_ones_symint(result.sym_sizes());
  const at::Tensor terms = dispatch<ActivationBackward>(ones, primal_of(preactivation), activation)
                               .mul(tangent_of(preactivation));
  if (terms.sym_sizes() == result.sym_sizes()) return set_tangent(result, terms);
  const c10::SymInt width = result.sym_size(-1);
  set_tangent(result, terms.narrow_symint(-1, 0, width).add(terms.narrow_symint(-1, width, width)));
}

}  // namespace gpuops
