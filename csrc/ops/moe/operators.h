#pragma once

#include "ops/operator.h"

namespace gpuops {

struct Moe
    : Operator<at::Tensor(Input, Input, Input, Input, Input, OptionalInput, OptionalInput, bool,
                          Text, std::optional<double>, OptionalInput, OptionalInput, Text)> {
  static constexpr Text kSchema =
      "moe(Tensor x, Tensor up, Tensor down, Tensor expert_ids, Tensor expert_weights, Tensor? "
      "up_bias=None, Tensor? down_bias=None, bool transpose_weight=False, str "
      "activation=\"swiglu\", float? limit=None, Tensor? up_scales=None, Tensor? down_scales=None, "
      "str format=\"none\") -> Tensor";
  static constexpr bool kAutocasts = true;
  static constexpr size_t kSparedArgument = 4;
  static constexpr uint32_t kPackedArguments = 0b11 << 1 | 0b11 << 10;
  static Kernel run;
  static Signature differentiate;
};

// moe when it needs a gradient. Rows of the pre-activation are sorted by expert, and `routes` is
// int32 [3, T k]: the assignment in each sorted row, its token, and each assignment's row or -1.
using MoeSaved = std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor>;

struct MoeForward
    : Operator<MoeSaved(Input, Input, Input, Input, Input, OptionalInput, OptionalInput, bool, Text,
                        std::optional<double>, OptionalInput, OptionalInput, Text)> {
  static constexpr Text kSchema =
      "_moe_forward(Tensor x, Tensor up, Tensor down, Tensor expert_ids, Tensor expert_weights,"
      " Tensor? up_bias=None, Tensor? down_bias=None, bool transpose_weight=False, str "
      "activation=\"swiglu\", float? limit=None, Tensor? up_scales=None, Tensor? down_scales=None, "
      "str format=\"none\") -> (Tensor result, Tensor preactivation, Tensor routes, Tensor "
      "offsets)";
  static Kernel run;
  static Signature differentiate;
};

// The gradients of x, up, down, expert_weights, up_bias and down_bias. One whose bit is not set in
// `wanted` has shape [0].
using MoeGradients =
    std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor, at::Tensor, at::Tensor>;

struct MoeBackward
    : Operator<MoeGradients(Input, Input, Input, Input, Input, OptionalInput, OptionalInput, Input,
                            Input, Input, bool, Text, int64_t, std::optional<double>, OptionalInput,
                            OptionalInput, Text)> {
  static constexpr Text kSchema =
      "_moe_backward(Tensor gradient, Tensor x, Tensor up, Tensor down, Tensor expert_weights, "
      "Tensor? up_bias, Tensor? down_bias, Tensor preactivation, Tensor routes, Tensor offsets,"
      " bool transpose_weight, str activation, int wanted, float? limit=None, Tensor? "
      "up_scales=None, Tensor? down_scales=None, str format=\"none\") -> (Tensor, Tensor, Tensor, "
      "Tensor, "
      "Tensor, Tensor)";
  static Kernel run;
  static Signature differentiate;
};

using MoeOperators = std::tuple<Moe, MoeForward, MoeBackward>;

}  // namespace gpuops
