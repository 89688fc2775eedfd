// Quantised weights have no derivatives.
#include "ops/decomposed.h"
#include "ops/operators.h"

namespace gpuops {

void check_frozen(Text op, Input values, OptionalInput scales) {
  TORCH_CHECK(!scales || !wants_derivative(values, scales), "gpuops::", op,
              ": quantised values and scales have no gradient, but one of them asks for it");
}

at::Tensor Dequantize::differentiate(Input values, Input scales, Text format,
                                     at::ScalarType dtype) {
  check_frozen(kNameOf<Dequantize>, values, scales);
  return below_autograd(dispatch<Dequantize>, values, scales, format, dtype);
}

}  // namespace gpuops
