// What the products with an activation share.
#pragma once

#include "ops/gemm/multiplier.h"
#include "ops/operator.h"

namespace gpuops {

Activation parse_activation(const Call& call, Text name);
// For an expert layer, which has one more, and a limit.
Activation parse_gate(const Call& call, Text name, std::optional<double> limit);

// The results of a product with an activation, and the ways to fill them.
class Activated {
 public:
  // `shape` is the product's, and `like` gives the dtype and the device.
  Activated(const Call& call, Activation activation, c10::SymIntArrayRef shape, Input like,
            bool keeps_preactivation);

  // What kernels write: contiguous, and so a stand-in for an out= tensor that is not.
  const at::Tensor& target() const { return target_; }

  Fusion fusion() const;

  // Unfused, this takes the product: in float32 or finer for our kernels, whose rows are `columns`
  // long, and in the result's dtype for ATen.
  at::Tensor room_for_product(bool is_for_aten, int64_t columns) const;
  void activate(Input product, int64_t columns) const;

  // The result, and the pre-activation if it is kept.
  TensorPair finish();

 private:
  const Call& call_;
  const Activation activation_;
  const c10::SymIntArrayRef shape_;
  at::Tensor result_, target_, preactivation_;
};

}  // namespace gpuops
