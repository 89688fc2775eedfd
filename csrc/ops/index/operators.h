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

// gather of rows under "strict", whose gradient leaves out one row, as an embedding's padding_idx.
struct PaddedGather : Operator<at::Tensor(Input, Input, int64_t)> {
  static constexpr Text kSchema =
      "_padded_gather(Tensor x, Tensor index, int padding_index) -> Tensor";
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

using IndexOperators = std::tuple<Gather, PaddedGather, SortIndex>;

}  // namespace gpuops
