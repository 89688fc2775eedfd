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

using ReduceOperators = std::tuple<ScatterSum>;

}  // namespace gpuops
