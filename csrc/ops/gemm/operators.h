#pragma once

#include "ops/operator.h"

namespace gpuops {

struct Matmul
    : Operator<at::Tensor(Input, Input, OptionalInput, bool, bool, Text, OptionalInput, Text)> {
  static constexpr Text kSchema =
      "matmul(Tensor a, Tensor b, Tensor? bias=None, bool transpose_a=False, bool "
      "transpose_b=False, str activation=\"none\", Tensor? b_scales=None, str format=\"none\") -> "
      "Tensor";
  static constexpr size_t kOutPosition = 5;
  static constexpr bool kAutocasts = true;
  static constexpr uint32_t kPackedArguments = 1 << 1 | 1 << 6;
  static Kernel run;
  static Signature differentiate;
};

struct GroupedMatmul : Operator<at::Tensor(Input, Input, Input, OptionalInput, OptionalInput, bool,
                                           Text, Text, OptionalInput, Text)> {
  static constexpr Text kSchema =
      "grouped_matmul(Tensor x, Tensor weight, Tensor offsets, Tensor? index=None, Tensor? "
      "bias=None, bool transpose_weight=False, str mode=\"raise\", str activation=\"none\", "
      "Tensor? weight_scales=None, str format=\"none\") -> "
      "Tensor";
  static constexpr bool kAutocasts = true;
  static constexpr uint32_t kPackedArguments = 1 << 1 | 1 << 8;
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

// A product with an activation runs as one of these two when it needs a derivative.
struct MatmulForward
    : Operator<TensorPair(Input, Input, OptionalInput, bool, bool, Text, OptionalInput, Text)> {
  static constexpr Text kSchema =
      "_matmul_forward(Tensor a, Tensor b, Tensor? bias=None, bool transpose_a=False, bool "
      "transpose_b=False, str activation=\"none\", Tensor? b_scales=None, str format=\"none\") -> "
      "(Tensor result, Tensor preactivation)";
  static Kernel run;
  static Signature differentiate;
};

struct GroupedMatmulForward : Operator<TensorPair(Input, Input, Input, OptionalInput, OptionalInput,
                                                  bool, Text, Text, OptionalInput, Text)> {
  static constexpr Text kSchema =
      "_grouped_matmul_forward(Tensor x, Tensor weight, Tensor offsets, Tensor? index=None, "
      "Tensor? bias=None, bool transpose_weight=False, str mode=\"raise\", str "
      "activation=\"none\", Tensor? weight_scales=None, str format=\"none\")"
      " -> (Tensor result, Tensor preactivation)";
  static Kernel run;
  static Signature differentiate;
};

struct ActivationBackward : Operator<at::Tensor(Input, Input, Text)> {
  static constexpr Text kSchema =
      "_activation_backward(Tensor gradient, Tensor preactivation, str activation) -> Tensor";
  static Kernel run;
  static Signature differentiate;
};

using GemmOperators = std::tuple<Matmul, GroupedMatmul, GroupedOuter, MatmulForward,
                                 GroupedMatmulForward, ActivationBackward>;

}  // namespace gpuops
