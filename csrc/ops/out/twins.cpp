#include "ops/out/twins.h"

#include <torch/library.h>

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

template <class Op, class Result, class... Arguments, size_t... Before, size_t... After>
auto out_kernel(const Call& call, Result (*)(const Call&, Arguments...),
                std::index_sequence<Before...>, std::index_sequence<After...>) {
  using All = std::tuple<Arguments...>;
  constexpr bool kIsList = std::is_same_v<Result, Tensors>;
  return [call](std::tuple_element_t<Before, All>... before,
                std::conditional_t<kIsList, at::TensorList, Input> out,
                std::tuple_element_t<Op::kOutPosition + After, All>... after) {
    run_into({out, kIsList}, call, Op::run, before..., after...);
  };
}

template <class Result, class... Arguments>
constexpr size_t count_arguments(Result (*)(Arguments...)) {
  return sizeof...(Arguments);
}

// PyTorch's own handling of lazy bits needs an operator that returns what it writes.
void keep_lazy_bits(torch::Library& library) {
  for_each_out_twin(
      [&](const char* name) { library.impl(name, torch::CppFunction::makeFallthrough()); });
}

std::vector<at::Tensor> tensors_in(const c10::IValue& value) {
  if (value.isTensor()) return {value.toTensor()};
  return value.isTensorList() ? value.toTensorVector() : std::vector<at::Tensor>();
}

// In a traced graph, the public twin and a copy, as for ATen's out=. Left to itself, PyTorch would
// rebuild a view for us to write to, and misplaces it if its base has a storage offset.
void compute_and_copy(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::string name = public_twin_of(op);
  const Call call{name, {allocate_with_aten, nullptr}};
  const c10::IValue written = *out_argument(op, *stack);
  stack->erase(out_argument(op, *stack));
  std::vector<at::Tensor> inputs;
  for (const auto& argument : torch::jit::last(*stack, op.schema().arguments().size() - 1)) {
    for (at::Tensor& input : tensors_in(argument)) {
      if (input.defined()) inputs.push_back(std::move(input));
    }
  }
  c10::Dispatcher::singleton().findSchemaOrThrow(("gpuops::" + name).c_str(), "").callBoxed(stack);

  const auto results = tensors_in(torch::jit::pop(*stack)), out = tensors_in(written);
  OutTensors out_tensors(out, written.isTensorList());
  out_tensors.check_count(call, results.size());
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

torch::jit::Stack::iterator out_argument(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const auto& all = op.schema().arguments();
  const auto out = std::find_if(all.begin(), all.end(), [](auto& a) { return a.alias_info(); });
  return stack.end() - (all.end() - out);
}

std::string out_twin_schema(const std::string& schema, size_t position) {
  const size_t open = schema.find('('), close = schema.find(") -> ");
  std::string twin = c10::str("_", schema.substr(0, open), "_out(");
  size_t end = open - 1;
  for (size_t i = 0; i < position; ++i) {
    const size_t start = end + 2;
    end = std::min(schema.find(", ", start), close);
    twin += schema.substr(start, std::min(schema.find('=', start), end) - start) + ", ";
  }
  twin += schema.back() == ']' ? "Tensor(a!)[] results" : "Tensor(a!) result";
  return twin + schema.substr(end, close - end) + ") -> ()";
}

void register_out_twins(torch::Library& library, const Backend& backend) {
  for_each_operator([&](auto op) {
    using Op = decltype(op);
    if constexpr (Op::kOutPosition > 0) {
      constexpr size_t kLater = count_arguments(Op::differentiate) - Op::kOutPosition;
      library.impl(c10::str("_", kNameOf<Op>, "_out").c_str(),
                   out_kernel<Op>({kNameOf<Op>, backend}, Op::run,
                                  std::make_index_sequence<Op::kOutPosition>(),
                                  std::make_index_sequence<kLater>()));
    }
  });
}

TORCH_LIBRARY_IMPL(gpuops, Functionalize, library) {
  for_each_out_twin([&](const char* name) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<compute_and_copy>());
  });
}

TORCH_LIBRARY_IMPL(gpuops, Conjugate, library) { keep_lazy_bits(library); }
TORCH_LIBRARY_IMPL(gpuops, Negative, library) { keep_lazy_bits(library); }

}  // namespace gpuops
