// What each operator means, on any device: check, allocate, describe the work, run it.
#pragma once

#include "ops/call.h"

namespace gpuops {

std::vector<at::Tensor> split(const Call& call, const at::Tensor& x, c10::SymIntArrayRef sizes,
                              int64_t dim);

std::vector<at::Tensor> split_equal(const Call& call, const at::Tensor& x, int64_t count,
                                    int64_t dim);

at::Tensor concat(const Call& call, at::TensorList tensors, int64_t dim);

at::Tensor vstack(const Call& call, at::TensorList tensors);

at::Tensor gather(const Call& call, const at::Tensor& x, const at::Tensor& index, int64_t dim,
                  int64_t batch_dims, std::string_view mode);

at::Tensor scatter_sum(const Call& call, const at::Tensor& src, const at::Tensor& index,
                       c10::SymInt size, int64_t dim, int64_t batch_dims, std::string_view mode);

at::Tensor matmul(const Call& call, const at::Tensor& a, const at::Tensor& b,
                  const std::optional<at::Tensor>& bias, bool transpose_a, bool transpose_b);

at::Tensor grouped_matmul(const Call& call, const at::Tensor& x, const at::Tensor& weight,
                          const at::Tensor& offsets, const std::optional<at::Tensor>& index,
                          const std::optional<at::Tensor>& bias, bool transpose_weight,
                          std::string_view mode);

// For each group, its picked rows of x, transposed, times its rows of y: [G, K, N], or [G, N, K] if
// flagged.
at::Tensor grouped_outer(const Call& call, const at::Tensor& x, const at::Tensor& y,
                         const at::Tensor& offsets, const std::optional<at::Tensor>& index,
                         bool transpose, std::string_view mode);

}  // namespace gpuops
