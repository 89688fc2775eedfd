#pragma once

#include "ops/operator.h"

namespace gpuops {

struct Gather : Operator<at::Tensor(Input, Input, int64_t, int64_t, Text)> {
  static constexpr Text kSchema =
      "gather(Tensor x, Tensor index, int dim=0, int batch_dims=0, str mode=\"raise\") -> Tensor";
  static constexpr size_t kOutPosition = 5;
  static Kernel run;
  static Signature differentiate;
};

struct SortIndex : Operator<TensorPair(Input, c10::SymInt, Text)> {
  static constexpr Text kSchema =
      "sort_index(Tensor index, SymInt size, str mode=\"raise\") -> (Tensor order, Tensor "
      "offsets)";
  static Kernel run;
  static Signature differentiate;
};

using IndexOperators = std::tuple<Gather, SortIndex>;

}  // namespace gpuops
