// The grouped products through ATen's batched one, still without waiting for the device.
#pragma once

#include "ops/gemm/grouped_matmul.h"

namespace gpuops {

// Both need at least one row and one group. `weight` is [G, K, N].
at::Tensor multiply_groups_with_aten(const GroupedRows& rows, const at::Tensor& weight,
                                     const at::Tensor& bias);
at::Tensor sum_outer_products_with_aten(const GroupedRows& rows, const at::Tensor& y,
                                        bool transpose);

}  // namespace gpuops
