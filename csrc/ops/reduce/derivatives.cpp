// Derivatives of the operators on groups of entries. Those of scatter_sum are with gather's.
#include "ops/decomposed.h"
#include "ops/operators.h"

namespace gpuops {
namespace {

std::optional<at::Tensor> if_present(Input tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

struct ReduceRule : Rule {
  static Gradients backward(Context* context, const Gradients& gradients) {
    const Gradients saved = context->get_saved_variables();
    const auto kept = [&](int i) { return if_present(saved[i]); };
    auto& data = context->saved_data;
    const bool wants_x = context->needs_input_grad(0), wants_weights = context->needs_input_grad(1);
    const auto [grad_x, grad_weights] = dispatch<GatherReduceBackward>(
        gradients[0], kept(0), saved[1], kept(2), kept(3), data["reduce"].toStringView(),
        data["mode"].toStringView(), kept(4), kept(5), kept(6), kept(7), data["rows"].toSymInt(),
        wants_x + 2 * wants_weights);
    return {wants_x ? grad_x : at::Tensor(), wants_weights ? grad_weights : at::Tensor()};
  }
};

// `sorted` is the order and the transposed graph, if known.
template <class Op, class Index, class... Sorted>
at::Tensor differentiate_reduce(Input x, Input offsets, const Index& index, OptionalInput weights,
                                Text reduce, Text mode, const Sorted&... sorted) {
  if (any_tensor(has_tangent, x, weights))
    return decomposed<Op>(x, offsets, index, weights, reduce, mode, sorted...);
  at::Tensor result =
      below_autograd(dispatch<Op>, x, offsets, index, weights, reduce, mode, sorted...);
  const auto plain = [](OptionalInput tensor) { return tensor.value_or(at::Tensor()); };
  record<ReduceRule>({x, plain(weights)}, result, [&](Context& context) {
    const bool needs_x = reduce == "max" || reduce == "min" || needs_gradient(plain(weights));
    Gradients kept{needs_x ? x : at::Tensor(), offsets, plain(index), plain(weights),
                   plain(sorted)...};
    kept.resize(8);
    context.save_for_backward(std::move(kept));
    context.saved_data["reduce"] = std::string(reduce);
    context.saved_data["mode"] = std::string(mode);
    context.saved_data["rows"] = x.sym_size(0);
  });
  return result;
}

struct GraphGatherRule : Rule {
  static Gradients backward(Context* context, const Gradients& gradients) {
    const Gradients saved = context->get_saved_variables();
    return {dispatch<GraphReduce>(gradients[0], saved[2], saved[1], {}, "sum", "strict", {}, {},
                                  saved[0], {})};
  }
};

struct SoftmaxRule : Rule {
  static Gradients backward(Context* context, const Gradients& gradients) {
    const Gradients saved = context->get_saved_variables();
    return {
        dispatch<SegmentSoftmaxBackward>(gradients[0], saved[0], saved[1], if_present(saved[2]))};
  }
};

template <class Op, class... Order>
at::Tensor differentiate_softmax(Input x, Input offsets, const Order&... order) {
  if (has_tangent(x)) return decomposed<Op>(x, offsets, order...);
  at::Tensor result = below_autograd(dispatch<Op>, x, offsets, order...);
  record<SoftmaxRule>(x, result, [&](Context& context) {
    context.save_for_backward({result, offsets, at::Tensor(order...)});
  });
  return result;
}

}  // namespace

at::Tensor GatherReduce::differentiate(Input x, Input offsets, OptionalInput index,
                                       OptionalInput weights, Text reduce, Text mode) {
  return differentiate_reduce<GatherReduce>(x, offsets, index, weights, reduce, mode);
}

at::Tensor GraphReduce::differentiate(Input x, Input offsets, Input index, OptionalInput weights,
                                      Text reduce, Text mode, OptionalInput order,
                                      OptionalInput inverse_offsets, Input inverse_index,
                                      OptionalInput inverse_order) {
  return differentiate_reduce<GraphReduce>(x, offsets, index, weights, reduce, mode, order,
                                           inverse_offsets, inverse_index, inverse_order);
}

TensorPair GatherReduceBackward::differentiate(
    Input gradient, OptionalInput x, Input offsets, OptionalInput index, OptionalInput weights,
    Text reduce, Text mode, OptionalInput order, OptionalInput inverse_offsets,
    OptionalInput inverse_index, OptionalInput inverse_order, c10::SymInt rows, int64_t wanted) {
  return differentiate_decomposed<GatherReduceBackward>(gradient, x, offsets, index, weights,
                                                        reduce, mode, order, inverse_offsets,
                                                        inverse_index, inverse_order, rows, wanted);
}

at::Tensor GraphGather::differentiate(Input x, Input index, Input order, Input offsets) {
  if (has_tangent(x) || x.is_complex()) return dispatch<Gather>(x, index, 0, 0, "strict");
  at::Tensor result = below_autograd(dispatch<GraphGather>, x, index, order, offsets);
  record<GraphGatherRule>(
      x, result, [&](Context& context) { context.save_for_backward({index, order, offsets}); });
  return result;
}

at::Tensor SegmentSoftmax::differentiate(Input x, Input offsets) {
  return differentiate_softmax<SegmentSoftmax>(x, offsets);
}

at::Tensor GraphSoftmax::differentiate(Input x, Input offsets, Input order) {
  return differentiate_softmax<GraphSoftmax>(x, offsets, order);
}

at::Tensor SegmentSoftmaxBackward::differentiate(Input gradient, Input result, Input offsets,
                                                 OptionalInput order) {
  return differentiate_decomposed<SegmentSoftmaxBackward>(gradient, result, offsets, order);
}

}  // namespace gpuops
