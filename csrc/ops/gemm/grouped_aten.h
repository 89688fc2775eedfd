// The grouped products through ATen's batched one, still without waiting for the device.
#pragma once

#include <ATen/core/Tensor.h>

namespace gpuops {

// The rows of x that `index` picks, or all of them if it is undefined, cut at `offsets`.
struct GroupedRows {
  const at::Tensor &x, &offsets;
  at::Tensor index;
  std::string_view mode;

  int64_t count() const { return (index.defined() ? index : x).size(0); }
};

// Both need at least one row and one group. `weight` is [G, K, N].
at::Tensor multiply_groups_with_aten(const GroupedRows& rows, const at::Tensor& weight,
                                     const at::Tensor& bias);
at::Tensor sum_outer_products_with_aten(const GroupedRows& rows, const at::Tensor& y,
                                        bool transpose);

}  // namespace gpuops
