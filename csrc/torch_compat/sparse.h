// A sparse tensor made past the dispatcher, since a recommender makes dozens a step.
#pragma once

#include <ATen/SparseTensorImpl.h>

namespace gpuops {

// `ids` is [1, count], sorted and distinct, and `values` is [count, width]. Both become its own.
inline at::Tensor bare_sparse_rows(const at::Tensor& ids, const at::Tensor& values, int64_t rows) {
  const c10::DispatchKeySet keys(values.options().layout(at::kSparse).computeDispatchKey());
  const c10::DeviceGuard guard(values.device());
  auto sparse = c10::make_intrusive<at::SparseTensorImpl>(keys, values.dtype());
  sparse->raw_resize_(1, 1, {rows, values.size(1)});
  sparse->set_indices_and_values_unsafe(ids, values);
  sparse->set_coalesced(true);
  return at::Tensor(std::move(sparse));
}

}  // namespace gpuops
