#pragma once

#include "ops/operator.h"

namespace gpuops {

struct Matmul : Operator<at::Tensor(Input, Input, OptionalInput, bool, bool)> {
  static constexpr Text kSchema =
      "matmul(Tensor a, Tensor b, Tensor? bias=None, bool transpose_a=False, bool "
      "transpose_b=False) -> Tensor";
  static constexpr size_t kOutPosition = 5;
  static constexpr bool kAutocasts = true;
  static Kernel run;
  static Signature differentiate;
};

struct GroupedMatmul
    : Operator<at::Tensor(Input, Input, Input, OptionalInput, OptionalInput, bool, Text)> {
  static constexpr Text kSchema =
      "grouped_matmul(Tensor x, Tensor weight, Tensor offsets, Tensor? index=None, Tensor? "
      "bias=None, bool transpose_weight=False, str mode=\"raise\") -> Tensor";
  static constexpr bool kAutocasts = true;
  static Kernel run;
  static Signature differentiate;
};

// For each group, its picked rows of x, transposed, times its rows of y: [G, K, N], or [G, N, K] if
// flagged.
struct GroupedOuter : Operator<at::Tensor(Input, Input, Input, OptionalInput, bool, Text)> {
  static constexpr Text kSchema =
      "_grouped_outer(Tensor x, Tensor y, Tensor offsets, Tensor? index=None, bool "
      "transpose=False, str mode=\"raise\") -> Tensor";
  static constexpr bool kAutocasts = true;
  static Kernel run;
  static Signature differentiate;
};

using GemmOperators = std::tuple<Matmul, GroupedMatmul, GroupedOuter>;

}  // namespace gpuops
