// What autograd needs of a call with out=: no derivative, and a new version of what it writes.
#include <torch/library.h>

#include "ops/out/twins.h"
#include "torch_compat/record.h"
#include "torch_compat/tensors.h"

namespace gpuops {
namespace {

template <class Visit>
void for_each_tensor(const c10::IValue& argument, const Visit& visit) {
  if (argument.isTensor()) {
    if (argument.toTensor().defined()) visit(argument.toTensor());
  } else if (argument.isTensorList()) {
    for (const c10::IValue& element : argument.toListRef()) for_each_tensor(element, visit);
  }
}

void refuse_derivatives(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                        torch::jit::Stack* stack) {
  const bool records = at::GradMode::is_enabled();
  for (const c10::IValue& argument : torch::jit::last(*stack, op.schema().arguments().size())) {
    for_each_tensor(argument, [&](const at::Tensor& tensor) {
      TORCH_CHECK(!(records && tensor.requires_grad()), "gpuops::", public_twin_of(op),
                  ": a call with out= has no gradient, but a tensor of shape ", tensor.sym_sizes(),
                  " requires one");
      TORCH_CHECK_NOT_IMPLEMENTED(
          !has_tangent(tensor), "gpuops::", public_twin_of(op),
          ": a call with out= has no forward derivative, but a tensor of shape ",
          tensor.sym_sizes(), " has a tangent");
    });
  }
  op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
}

// Before the call, so that an inference tensor is refused while it still has its values.
void bump_versions(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                   torch::jit::Stack* stack) {
  for_each_tensor(*out_argument(op, *stack), bump_version);
  const at::AutoDispatchBelowADInplaceOrView guard;
  op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
}

}  // namespace

TORCH_LIBRARY_IMPL(gpuops, Autograd, library) {
  for_each_out_twin([&](const char* name) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<refuse_derivatives>());
  });
}

TORCH_LIBRARY_IMPL(gpuops, ADInplaceOrView, library) {
  for_each_out_twin([&](const char* name) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<bump_versions>());
  });
}

}  // namespace gpuops
