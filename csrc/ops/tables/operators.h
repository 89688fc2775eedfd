#pragma once

#include "ops/operator.h"

namespace gpuops {

struct EmbeddingBags
    : Operator<at::Tensor(at::TensorList, Input, Input, OptionalInput, Text, bool)> {
  static constexpr Text kSchema =
      "embedding_bags(Tensor[] tables, Tensor offsets, Tensor index, Tensor? weights=None, str "
      "reduce=\"sum\", bool sparse=False) -> Tensor";
  static Kernel run;
  static Signature differentiate;
};

// The gradients of tables with so many rows and columns. One that is not wanted is given no rows.
struct EmbeddingBagsBackward : Operator<Tensors(Input, c10::SymIntArrayRef, c10::SymIntArrayRef,
                                                Input, Input, OptionalInput, Text, bool)> {
  static constexpr Text kSchema =
      "_embedding_bags_backward(Tensor gradient, SymInt[] rows, SymInt[] widths, Tensor offsets, "
      "Tensor index, Tensor? weights, str reduce, bool sparse) -> Tensor[]";
  static Kernel run;
  static Signature differentiate;
};

// The gradient of the weights, in float32 or finer.
struct EmbeddingBagsDot : Operator<at::Tensor(Input, at::TensorList, Input, Input, Text)> {
  static constexpr Text kSchema =
      "_embedding_bags_dot(Tensor gradient, Tensor[] tables, Tensor offsets, Tensor index, str "
      "reduce) -> Tensor";
  static Kernel run;
  static Signature differentiate;
};

using TableOperators = std::tuple<EmbeddingBags, EmbeddingBagsBackward, EmbeddingBagsDot>;

// One step of an optimizer, from each table's sparse gradient: its ids, and a row for each. `rule`
// is "adagrad", "rowwise" or "adam". `states` has each table's first state, and then for Adam each
// one's second. It writes in place and has no derivative, so it is not in the list of operators.
struct UpdateRows : Operator<void(at::TensorList, at::TensorList, at::TensorList, at::TensorList,
                                  Text, at::ArrayRef<double>, double, double, double, bool)> {
  static constexpr Text kSchema =
      "_update_rows(Tensor(a!)[] tables, Tensor(b!)[] states, Tensor[] ids, Tensor[] gradients, "
      "str "
      "rule, float[] rates, float eps, float beta1, float beta2, bool maximize) -> ()";
  static Kernel run;
};

}  // namespace gpuops
