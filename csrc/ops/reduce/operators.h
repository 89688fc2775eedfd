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

// For each of `size` targets, the sum or mean of weights[j] * x[source[j]] over its edges, which
// may come in any order. Also gives the targets' int32 offsets. Ids are checked as under "strict".
struct EdgeReduce : Operator<TensorPair(Input, Input, Input, OptionalInput, c10::SymInt, Text)> {
  static constexpr Text kSchema =
      "_edge_reduce(Tensor x, Tensor source, Tensor target, Tensor? weights, SymInt size, str "
      "reduce) -> (Tensor result, Tensor offsets)";
  static Kernel run;
  static Signature differentiate;
};

// The gradients of x, which has `rows` rows, and of the weights. One whose bit is not set in
// `wanted` has shape [0]. Only an extreme and the weights' gradient need x.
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
    std::tuple<ScatterSum, GatherReduce, GraphReduce, EdgeReduce, GatherReduceBackward, GraphGather,
               SegmentSoftmax, GraphSoftmax, SegmentSoftmaxBackward>;

}  // namespace gpuops
