// What becomes of a finished accumulator: the bias is added, and it is rounded once. Every kernel
// that stores a product gets its values from here. cpu/gemm/epilogue.h is the CPU's twin.
#pragma once

#include "kernels/common/vendor.h"

namespace gpuops::kernels {

// One thread's results, which round as a store asks for them.
template <class Acc>
class Results {
 public:
  GPUOPS_DEVICE explicit Results(const Acc* values) : values_(values) {}

  template <class Out>
  GPUOPS_DEVICE Out at(int i) const {
    return narrow<Out>(values_[i]);
  }

  // Results i and i + 1 in a half type, with the first in the low bits.
  template <class Out>
  GPUOPS_DEVICE uint32_t pair(int i) const {
    return narrow_pair<Out>(values_[i], values_[i + 1]);
  }

 private:
  const Acc* values_;
};

// Works in place. If there is a bias, asks for bias_at(i) in rising order of i.
template <class Acc, int Count, class BiasAt>
GPUOPS_DEVICE Results<Acc> apply_epilogue(Acc (&acc)[Count], bool has_bias, BiasAt bias_at) {
  if (has_bias) {
#pragma unroll
    for (int i = 0; i < Count; ++i) acc[i] += widen(bias_at(i));
  }
  return Results<Acc>(acc);
}

}  // namespace gpuops::kernels
