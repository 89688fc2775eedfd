// The private operators behind out=. Each runs its public twin with out tensors as its results.
#pragma once

#include "ops/backend.h"
#include "ops/operators.h"

namespace gpuops {

// From "f(Tensor x, int n=0, int m=1) -> Tensor" at position 2, makes
// "_f_out(Tensor x, int n, Tensor(a!) result, int m=1) -> ()".
std::string out_twin_schema(const std::string& schema, size_t position);

void register_out_twins(torch::Library& library, const Backend& backend);

// Calls visit(name) for each twin.
template <class Visit>
void for_each_out_twin(Visit&& visit) {
  for_each_operator([&](auto op) {
    if (op.kOutPosition > 0) visit(c10::str("_", kNameOf<decltype(op)>, "_out").c_str());
  });
}

// "concat" for "gpuops::_concat_out".
std::string public_twin_of(const c10::OperatorHandle& op);

// The argument on the stack that a twin writes to.
torch::jit::Stack::iterator out_argument(const c10::OperatorHandle& op, torch::jit::Stack& stack);

}  // namespace gpuops
