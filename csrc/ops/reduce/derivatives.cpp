// Derivatives of the operators on groups of entries. Those of scatter_sum are with gather's.
#include "ops/decomposed.h"
#include "ops/operators.h"

namespace gpuops {
namespace {

struct ReduceRule : Rule {
  static Gradients backward(Context* context, const Gradients& gradients) {
    const Gradients saved = context->get_saved_variables();
    const auto kept = [&](int i) { return if_present(saved[i]); };
    auto& data = context->saved_data;
    const bool wants_x = context->needs_input_grad(0), wants_weights = context->needs_input_grad(1);
    // The backward operator's own derivative stores a row for each entry. A sum's need not.
    if (at::GradMode::is_enabled() && kept(5) && !wants_weights &&
        data["reduce"].toStringView() == "sum") {
      return {
          dispatch<GraphReduce>(gradients[0], saved[5], saved[6], kept(3), "sum",
                                data["mode"].toStringView(), kept(7), saved[1], saved[2], kept(4)),
          {}};
    }
    const auto [grad_x, grad_weights] = dispatch<GatherReduceBackward>(
        gradients[0], kept(0), saved[1], kept(2), kept(3), data["reduce"].toStringView(),
        data["mode"].toStringView(), kept(4), kept(5), kept(6), kept(7), data["rows"].toSymInt(),
        wants_x + 2 * wants_weights);
    return {wants_x ? grad_x : at::Tensor(), wants_weights ? grad_weights : at::Tensor()};
  }
};

// `sorted` is the order and the transposed graph, if known. `rest` is the operator's last
// arguments.
template <class Op, class Index, class... Rest>
at::Tensor differentiate_reduce(std::array<at::Tensor, 4> sorted, Input x, Input offsets,
                                const Index& index, OptionalInput weights, Text reduce, Text mode,
                                const Rest&... rest) {
  if (any_tensor(has_tangent, x, weights))
    return decomposed<Op>(x, offsets, index, weights, reduce, mode, rest...);
  at::Tensor result =
      below_autograd(dispatch<Op>, x, offsets, index, weights, reduce, mode, rest...);
  record<ReduceRule>({x, or_absent(weights)}, result, [&](Context& context) {
    const bool needs_x = reduce == "max" || reduce == "min" || needs_gradient(or_absent(weights));
    context.save_for_backward({needs_x ? x : at::Tensor(), offsets, or_absent(index),
                               or_absent(weights), sorted[0], sorted[1], sorted[2], sorted[3]});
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

template <class Op, class Last>
at::Tensor differentiate_softmax(Input order, Input x, Input offsets, const Last& last) {
  if (has_tangent(x)) return decomposed<Op>(x, offsets, last);
  at::Tensor result = below_autograd(dispatch<Op>, x, offsets, last);
  record<SoftmaxRule>(
      x, result, [&](Context& context) { context.save_for_backward({result, offsets, order}); });
  return result;
}

}  // namespace

at::Tensor GatherReduce::differentiate(Input x, Input offsets, OptionalInput index,
                                       OptionalInput weights, Text reduce, Text mode, bool padded) {
  return differentiate_reduce<GatherReduce>({}, x, offsets, index, weights, reduce, mode, padded);
}

at::Tensor GraphReduce::differentiate(Input x, Input offsets, Input index, OptionalInput weights,
                                      Text reduce, Text mode, OptionalInput order,
                                      OptionalInput inverse_offsets, Input inverse_index,
                                      OptionalInput inverse_order) {
  return differentiate_reduce<GraphReduce>(
      {or_absent(order), or_absent(inverse_offsets), inverse_index, or_absent(inverse_order)}, x,
      offsets, index, weights, reduce, mode, order, inverse_offsets, inverse_index, inverse_order);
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

at::Tensor SegmentSoftmax::differentiate(Input x, Input offsets, bool padded) {
  return differentiate_softmax<SegmentSoftmax>({}, x, offsets, padded);
}

at::Tensor GraphSoftmax::differentiate(Input x, Input offsets, Input order) {
  return differentiate_softmax<GraphSoftmax>(order, x, offsets, order);
}

at::Tensor SegmentSoftmaxBackward::differentiate(Input gradient, Input result, Input offsets,
                                                 OptionalInput order) {
  return differentiate_decomposed<SegmentSoftmaxBackward>(gradient, result, offsets, order);
}

}  // namespace gpuops
