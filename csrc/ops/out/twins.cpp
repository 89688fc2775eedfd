// The private operators behind out=. Each runs its public twin with the out tensors as its results.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "ops/operators.h"
#include "ops/out/out_tensors.h"

namespace gpuops {
namespace {

at::Tensor resolved(const at::Tensor& input) { return input.resolve_conj().resolve_neg(); }

std::optional<at::Tensor> resolved(const std::optional<at::Tensor>& input) {
  return input && input->defined() ? resolved(*input) : input;
}

std::vector<at::Tensor> resolved(const at::TensorList& inputs) {
  std::vector<at::Tensor> all;
  for (const at::Tensor& input : inputs) all.push_back(resolved(input));
  return all;
}

template <class Other>
const Other& resolved(const Other& argument) {
  return argument;
}

template <class Operator, class... Arguments>
void run_into(OutTensors out_tensors, Call call, Operator op, const Arguments&... arguments) {
  (out_tensors.note(arguments), ...);
  call.out_tensors = &out_tensors;
  if (call.has_data() && out_tensors.has_lazy_inputs()) {
    op(call, resolved(arguments)...);
  } else {
    op(call, arguments...);
  }
  if (call.has_data()) out_tensors.apply_lazy_bits();
}

std::string out_name(const Call& call) { return c10::str("_", call.op, "_out"); }

template <class... Arguments>
void bind_out(torch::Library& library, const Call& call,
              at::Tensor (*op)(const Call&, Arguments...)) {
  library.impl(out_name(call).c_str(), [call, op](Arguments... arguments, const at::Tensor& out) {
    run_into({out, /*is_list=*/false}, call, op, arguments...);
  });
}

int64_t count_pieces(int64_t count) { return count; }
int64_t count_pieces(c10::SymIntArrayRef sizes) { return static_cast<int64_t>(sizes.size()); }

void check_count(const Call& call, int64_t pieces, at::TensorList out) {
  TORCH_CHECK(pieces == static_cast<int64_t>(out.size()), call,
              "out must have a tensor for each of the ", pieces, " pieces, but has ", out.size());
}

template <class Sizes>
void bind_out(torch::Library& library, const Call& call,
              std::vector<at::Tensor> (*op)(const Call&, const at::Tensor&, Sizes, int64_t)) {
  library.impl(out_name(call).c_str(),
               [call, op](const at::Tensor& x, Sizes sizes, int64_t dim, at::TensorList out) {
                 check_count(call, count_pieces(sizes), out);
                 run_into({out, /*is_list=*/true}, call, op, x, sizes, dim);
               });
}

// PyTorch's own handling of lazy bits needs an operator that returns what it writes.
void keep_lazy_bits(torch::Library& library) {
  for (const char* name : kOutOperators) library.impl(name, torch::CppFunction::makeFallthrough());
}

std::vector<at::Tensor> tensors_in(const c10::IValue& value) {
  if (value.isTensor()) return {value.toTensor()};
  return value.isTensorList() ? value.toTensorVector() : std::vector<at::Tensor>();
}

// In a traced graph, the public twin and a copy, as for ATen's out=. Left to itself, PyTorch would
// rebuild a view for us to write to, and misplaces it if its base has a storage offset.
void compute_and_copy(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::string name = public_twin_of(op);
  const Call call{name.c_str(), {allocate_with_aten, nullptr}};
  const c10::IValue written = torch::jit::pop(*stack);
  std::vector<at::Tensor> inputs;
  for (const auto& argument : torch::jit::last(*stack, op.schema().arguments().size() - 1)) {
    for (at::Tensor& input : tensors_in(argument)) {
      if (input.defined()) inputs.push_back(std::move(input));
    }
  }
  c10::Dispatcher::singleton().findSchemaOrThrow(("gpuops::" + name).c_str(), "").callBoxed(stack);

  const auto results = tensors_in(torch::jit::pop(*stack)), out = tensors_in(written);
  check_count(call, static_cast<int64_t>(results.size()), out);
  OutTensors out_tensors(out, written.isTensorList());
  out_tensors.note(at::TensorList(inputs));
  for (const auto& result : results)
    out_tensors.take(call, result.sym_sizes(), result.scalar_type());
  for (size_t i = 0; i < out.size(); ++i) out[i].copy_(results[i]);
}

}  // namespace

std::string public_twin_of(const c10::OperatorHandle& op) {
  const std::string& name = op.schema().name();
  const size_t start = name.find('_') + 1;
  return name.substr(start, name.rfind('_') - start);
}

void register_out_operators(torch::Library& library, const Backend& backend) {
  bind_out(library, {"split", backend}, split);
  bind_out(library, {"split_equal", backend}, split_equal);
  bind_out(library, {"concat", backend}, concat);
  bind_out(library, {"vstack", backend}, vstack);
  bind_out(library, {"gather", backend}, gather);
  bind_out(library, {"matmul", backend}, matmul);
}

TORCH_LIBRARY_IMPL(gpuops, Functionalize, library) {
  for (const char* name : kOutOperators) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<compute_and_copy>());
  }
}

TORCH_LIBRARY_IMPL(gpuops, Conjugate, library) { keep_lazy_bits(library); }
TORCH_LIBRARY_IMPL(gpuops, Negative, library) { keep_lazy_bits(library); }

}  // namespace gpuops
