#pragma once

#include "ops/operator.h"

namespace gpuops {

struct LinearCrossEntropy : Operator<at::Tensor(Input, Input, Input, OptionalInput, Text, int64_t,
                                                double, double, std::optional<double>)> {
  static constexpr Text kSchema =
      "linear_cross_entropy(Tensor x, Tensor weight, Tensor target, Tensor? bias=None, str "
      "reduction=\"mean\", int ignore_index=-100, float label_smoothing=0.0, float "
      "logit_scale=1.0, float? softcap=None) -> Tensor";
  static constexpr bool kAutocasts = true;
  static Kernel run;
  static Signature differentiate;
};

// The loss, and the gradients of x, weight and bias in float32 or finer. `wanted` has a bit for
// each, and the others are empty. Without the loss's own `gradient`, that is 1.
struct LinearCrossEntropyGradients
    : Operator<std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor>(
          Input, Input, Input, OptionalInput, Text, int64_t, double, double, std::optional<double>,
          OptionalInput, int64_t)> {
  static constexpr Text kSchema =
      "_linear_cross_entropy_gradients(Tensor x, Tensor weight, Tensor target, Tensor? bias, str "
      "reduction, int ignore_index, float label_smoothing, float logit_scale, float? softcap, "
      "Tensor? gradient, int wanted) -> (Tensor, Tensor, Tensor, Tensor)";
  static Kernel run;
  static Signature differentiate;
};

// The same for eager autograd, which alone can lend a tensor to be overwritten. So it is not in the
// list of operators. Given empty `logits`, it keeps the logits there in place of making gradients,
// if they take no more memory. Given those, it uses them up, and rounds the gradients itself.
struct LinearCrossEntropyKeeping
    : Operator<std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor>(
          Input, Input, Input, OptionalInput, Text, int64_t, double, double, std::optional<double>,
          OptionalInput, int64_t, Input)> {
  static constexpr Text kSchema =
      "_linear_cross_entropy_keeping(Tensor x, Tensor weight, Tensor target, Tensor? bias, str "
      "reduction, int ignore_index, float label_smoothing, float logit_scale, float? softcap, "
      "Tensor? gradient, int wanted, Tensor(a!) logits) -> (Tensor, Tensor, Tensor, Tensor)";
  static Kernel run;
};

// The same loss, of logits that a model has made: [..., classes]. They are never widened.
struct CrossEntropy : Operator<at::Tensor(Input, Input, Text, int64_t)> {
  static constexpr Text kSchema =
      "_cross_entropy(Tensor logits, Tensor target, str reduction, int ignore_index) -> Tensor";
  static Kernel run;
  static Signature differentiate;
};

struct CrossEntropyBackward : Operator<at::Tensor(Input, Input, Input, Text, int64_t)> {
  static constexpr Text kSchema =
      "_cross_entropy_backward(Tensor gradient, Tensor logits, Tensor target, str reduction, int "
      "ignore_index) -> Tensor";
  static Kernel run;
  static Signature differentiate;
};

using LossOperators =
    std::tuple<LinearCrossEntropy, LinearCrossEntropyGradients, CrossEntropy, CrossEntropyBackward>;

}  // namespace gpuops
