// The grouped products, for operators that are made of them.
#pragma once

#include "ops/gemm/activation.h"
#include "ops/quantized/weight.h"

namespace gpuops {

// The rows of x that `index` picks, or all of them if it is undefined, cut at `offsets`.
struct GroupedRows {
  const at::Tensor &x, &offsets;
  at::Tensor index;
  Text mode;

  int64_t count() const { return (index.defined() ? index : x).size(0); }
};

struct GroupedProduct {
  GroupedRows rows;
  const Weight& weight;
  at::Tensor bias;
  bool transposed;
};

// The result, and the pre-activation if it is to be kept.
TensorPair multiply_groups(const Call& call, const GroupedProduct& product,
                           Activation activation = {}, bool keeps_preactivation = false);

// Takes the product as the gradient of an activation's result, and fills `tensors`. Their rows past
// the last offset may hold anything.
void multiply_groups_into_gradient(const Call& call, const GroupedProduct& product,
                                   Activation activation, const ActivationGradient& tensors);

// The sum of each group's rows, from dispatcher operators.
at::Tensor sum_group_rows(Input y, Input offsets);

}  // namespace gpuops
