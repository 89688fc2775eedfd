#pragma once

#include "ops/operator.h"

namespace gpuops {

struct Dequantize : Operator<at::Tensor(Input, Input, Text, at::ScalarType)> {
  static constexpr Text kSchema =
      "dequantize(Tensor values, Tensor scales, str format, ScalarType dtype) -> Tensor";
  static Kernel run;
  static Signature differentiate;
};

using QuantizedOperators = std::tuple<Dequantize>;

// If there are scales, fails when a derivative is asked of them or of the values.
void check_frozen(Text op, Input values, OptionalInput scales);

}  // namespace gpuops
