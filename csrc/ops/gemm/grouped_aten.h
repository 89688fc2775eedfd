// The grouped products through ATen, still without waiting for the device.
//
// All need at least one row and one group. `weight` is [G, K, N].
#pragma once

#include "ops/gemm/grouped_matmul.h"

namespace gpuops {

// Groups are padded for a batched product.
at::Tensor multiply_groups_in_bands(const GroupedRows& rows, const at::Tensor& weight,
                                    const at::Tensor& bias);
at::Tensor sum_outer_products_in_bands(const GroupedRows& rows, const at::Tensor& y,
                                       bool transpose);

// Where suits_grouped_mm() holds. Rows past the last offset are left unwritten.
at::Tensor multiply_with_grouped_mm(const GroupedRows& rows, const at::Tensor& weight);
at::Tensor sum_outer_products_with_grouped_mm(const GroupedRows& rows, const at::Tensor& y,
                                              bool transpose);

}  // namespace gpuops
