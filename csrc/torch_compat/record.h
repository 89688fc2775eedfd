// Attaches a backward node to results, as ATen's generated code does. Unlike autograd::Function,
// this works under torch.func and in forward mode.
#pragma once

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/graph_task.h>

namespace gpuops {

// Whether a Python class, such as DTensor, runs the tensor's operators, and no tracer is at work.
inline bool is_eager_subclass(const at::Tensor& tensor) {
  return tensor.key_set().has(c10::DispatchKey::Python) && !c10::impl::dispatch_mode_enabled();
}

using Context = torch::autograd::AutogradContext;
using Gradients = torch::autograd::variable_list;

// A rule adds `static Gradients backward(Context*, const Gradients&)`, which returns one gradient
// for each recorded input, and may only call dispatcher operators.
struct Rule {
  static constexpr bool is_traceable = true;
};

template <class Operator, class... Arguments>
auto below_autograd(const Operator& op, Arguments&&... arguments) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  return op(std::forward<Arguments>(arguments)...);
}

template <class Result, class... Arguments>
Result call_kernel_at(const c10::OperatorHandle& op, c10::DispatchKey key,
                      const Arguments&... arguments) {
  torch::jit::Stack stack{c10::IValue(arguments)...};
  op.callBoxedForDispatchKey(key, stack);
  return c10::impl::PopResult<Result>::call(stack);
}

// Nodes are held by shared_ptr up to torch 2.11, and by intrusive_ptr in later releases.
template <class Node>
auto make_node() {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Node>) {
    return c10::make_intrusive<Node>();
  } else {
    return std::shared_ptr<Node>(new Node(), [](auto* node) { deleteNode(node); });
  }
}

inline bool needs_gradient(const at::Tensor& tensor) {
  return tensor.defined() && tensor.requires_grad();
}

// If a gradient is wanted, records RuleType between inputs and results, and calls save(context).
// Any input or result may be absent, that is, undefined. Results of an integer dtype get no
// history.
template <class RuleType, class Save>
void record(at::TensorList inputs, at::TensorList results, Save&& save) {
  if (!at::GradMode::is_enabled() || std::none_of(inputs.begin(), inputs.end(), needs_gradient)) {
    return;
  }
  auto node = make_node<torch::autograd::CppNode<RuleType>>();
  node->set_ctx_grad_fn(node);
  node->set_next_edges(torch::autograd::collect_next_edges(inputs));
  node->is_variable_input_.assign(inputs.size(), true);
  node->input_info_.reserve(inputs.size());
  for (const at::Tensor& input : inputs) {
    input.defined() ? node->input_info_.emplace_back(input) : node->input_info_.emplace_back();
  }
  node->output_info_.reserve(results.size());
  for (const at::Tensor& result : results) {
    if (result.defined() && (result.is_floating_point() || result.is_complex())) {
      torch::autograd::set_history(result, node);
      node->output_info_.emplace_back(result);
    } else {
      node->add_input_metadata(torch::autograd::Node::undefined_input{});
      node->output_info_.emplace_back();
    }
  }
  save(node->ctx_);
  node->save_variables_to_ctx();
}

// Whether nothing traces or maps these tensors, or watches their operators.
inline bool are_plain(at::TensorList tensors) { return !at::areAnyTensorSubclassLike(tensors); }

// In a backward: whether it is the last to read its saved tensors, and they are plain.
inline bool may_overwrite_saved(at::TensorList operands) {
  return !torch::autograd::get_current_graph_task_keep_graph() && are_plain(operands);
}

// Compiled autograd lets a saved number vary, but compiles again for each new saved list. So sizes
// are saved one by one, unless they are so many that eager calls would feel it.
constexpr size_t kMaxSeparateSizes = 64;

inline void save_sizes(Context& context, const std::string& name, c10::SymIntArrayRef sizes) {
  if (sizes.size() > kMaxSeparateSizes) {
    context.saved_data[name] = sizes;
    return;
  }
  for (size_t i = 0; i < sizes.size(); ++i) context.saved_data[name + std::to_string(i)] = sizes[i];
}

inline std::vector<c10::SymInt> saved_sizes(const Context& context, const std::string& name) {
  const auto& saved = context.saved_data;
  if (saved.count(name)) return saved.at(name).toSymIntVector();
  std::vector<c10::SymInt> sizes;
  for (auto size = saved.find(name + "0"); size != saved.end();
       size = saved.find(name + std::to_string(sizes.size()))) {
    sizes.push_back(size->second.toSymInt());
  }
  return sizes;
}

// Forward mode. PyTorch has one level of it, level 0; torch.func nests by wrapping tensors.

inline bool has_tangent(const at::Tensor& tensor) {
  return tensor.defined() && tensor._fw_grad(0).defined();
}

inline const at::Tensor& tangent_of(const at::Tensor& tensor) { return tensor._fw_grad(0); }

inline at::Tensor primal_of(const at::Tensor& tensor) { return tensor._fw_primal(0); }

inline void set_tangent(const at::Tensor& result, const at::Tensor& tangent) {
  result._set_fw_grad(tangent, 0, /*is_inplace_op=*/false);
}

}  // namespace gpuops
