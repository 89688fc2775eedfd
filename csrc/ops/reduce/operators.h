#pragma once

#include "ops/operator.h"

namespace gpuops {

struct ScatterSum : Operator<at::Tensor(Input, Input, c10::SymInt, int64_t, int64_t, Text)> {
  static constexpr Text kSchema =
      "scatter_sum(Tensor src, Tensor index, SymInt size, int dim=0, int batch_dims=0, str "
      "mode=\"raise\") -> Tensor";
  static Kernel run;
  static Signature differentiate;
};

struct GatherReduce
    : Operator<at::Tensor(Input, Input, OptionalInput, OptionalInput, Text, Text, bool)> {
  static constexpr Text kSchema =
      "gather_reduce(Tensor x, Tensor offsets, Tensor? index=None, Tensor? weights=None, str "
      "reduce=\"sum\", str mode=\"raise\", bool padded=True) -> Tensor";
  static Kernel run;
  static Signature differentiate;
};

// gather_reduce over edges that are sorted both ways, so that backward need not sort. Entry j takes
// weights[order[j]]. The inverse_* lists are the transposed graph (CSC): entries are grouped by the
// row that they gather, and index their group. Without inverse offsets, each row has one.
struct GraphReduce : Operator<at::Tensor(Input, Input, Input, OptionalInput, Text, Text,
                                         OptionalInput, OptionalInput, Input, OptionalInput)> {
  static constexpr Text kSchema =
      "_graph_reduce(Tensor x, Tensor offsets, Tensor index, Tensor? weights, str reduce, str "
      "mode, Tensor? order, Tensor? inverse_offsets, Tensor inverse_index, Tensor? inverse_order) "
      "-> Tensor";
  static Kernel run;
  static Signature differentiate;
};

// The two operators on edges that come in any order, which are each other's derivatives. Ids are
// checked as under "strict". Their last arguments are what sort_index gives for the targets and the
// sources, where that is known. Offsets without an order mean that the edges are in that order.

// For each of `size` targets, the reduction of weights[j] * x[source[j]] over its edges. Without
// sources, edge j has row j. It also takes scatter_reduce's "amax" and "amin". If it had to sort,
// it returns the targets' int32 offsets and order, and otherwise two of shape [0].
struct EdgeReduce : Operator<std::tuple<at::Tensor, at::Tensor, at::Tensor>(
                        Input, OptionalInput, Input, OptionalInput, c10::SymInt, Text,
                        OptionalInput, OptionalInput, OptionalInput, OptionalInput)> {
  static constexpr Text kSchema =
      "_edge_reduce(Tensor x, Tensor? source, Tensor target, Tensor? weights, SymInt size, str "
      "reduce, Tensor? offsets=None, Tensor? order=None, Tensor? source_offsets=None, Tensor? "
      "source_order=None) -> (Tensor, Tensor, Tensor)";
  static Kernel run;
  static Signature differentiate;
};

// SDDMM: for each edge, the product of its ends' rows, summed until `rank` dimensions are left. The
// result has the rows' dtype, unless it is asked for in float32.
struct EdgeDot : Operator<at::Tensor(Input, Input, Input, Input, int64_t, bool, Input,
                                     OptionalInput, OptionalInput, OptionalInput)> {
  static constexpr Text kSchema =
      "_edge_dot(Tensor at_sources, Tensor at_targets, Tensor source, Tensor target, int rank, "
      "bool in_float32, Tensor offsets, Tensor? order=None, Tensor? source_offsets=None, Tensor? "
      "source_order=None) -> Tensor";
  static Kernel run;
  static Signature differentiate;
};

// The gradients of x, which has `rows` rows, and of the weights. One whose bit is not set in
// `wanted` has shape [0]. Only an extreme and the weights' gradient need x. With "amax" and "amin",
// an extreme of zero has one more tie, as in scatter_reduce: the zero that its result started from.
struct GatherReduceBackward
    : Operator<TensorPair(Input, OptionalInput, Input, OptionalInput, OptionalInput, Text, Text,
                          OptionalInput, OptionalInput, OptionalInput, OptionalInput, c10::SymInt,
                          int64_t)> {
  static constexpr Text kSchema =
      "_gather_reduce_backward(Tensor gradient, Tensor? x, Tensor offsets, Tensor? index, Tensor? "
      "weights, str reduce, str mode, Tensor? order, Tensor? inverse_offsets, Tensor? "
      "inverse_index, Tensor? inverse_order, SymInt rows, int wanted) -> (Tensor, Tensor)";
  static Kernel run;
  static Signature differentiate;
};

// gather of rows, with the results of sort_index for its backward.
struct GraphGather : Operator<at::Tensor(Input, Input, Input, Input)> {
  static constexpr Text kSchema =
      "_graph_gather(Tensor x, Tensor index, Tensor order, Tensor offsets) -> Tensor";
  static Kernel run;
  static Signature differentiate;
};

struct SegmentSoftmax : Operator<at::Tensor(Input, Input, bool)> {
  static constexpr Text kSchema =
      "segment_softmax(Tensor x, Tensor offsets, bool padded=True) -> Tensor";
  static Kernel run;
  static Signature differentiate;
};

// Entry j is row order[j], of x and of the result. Every entry is in a group.
struct GraphSoftmax : Operator<at::Tensor(Input, Input, Input)> {
  static constexpr Text kSchema =
      "_graph_softmax(Tensor x, Tensor offsets, Tensor order) -> Tensor";
  static Kernel run;
  static Signature differentiate;
};

struct SegmentSoftmaxBackward : Operator<at::Tensor(Input, Input, Input, OptionalInput)> {
  static constexpr Text kSchema =
      "_segment_softmax_backward(Tensor gradient, Tensor result, Tensor offsets, Tensor? order) "
      "-> Tensor";
  static Kernel run;
  static Signature differentiate;
};

using ReduceOperators =
    std::tuple<ScatterSum, GatherReduce, GraphReduce, EdgeReduce, EdgeDot, GatherReduceBackward,
               GraphGather, SegmentSoftmax, GraphSoftmax, SegmentSoftmaxBackward>;

}  // namespace gpuops
