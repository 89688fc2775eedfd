// Shortcuts past the dispatcher, each of which saves about half a microsecond.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>

namespace gpuops {

// A view for ATen to read or write, which autograd does not know of.
inline at::Tensor bare_view(const at::Tensor& tensor, at::IntArrayRef sizes,
                            at::IntArrayRef strides, int64_t start = 0) {
  at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      c10::TensorImpl::VIEW, c10::Storage(tensor.storage()), tensor.key_set(), tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides,
                                                    tensor.storage_offset() + start);
  return view;
}

using at::detail::empty_cpu;

inline void bump_version(const at::Tensor& tensor) { tensor.unsafeGetTensorImpl()->bump_version(); }

// The same for tensors that share a storage, even one without an address.
inline const void* storage_identity(const at::Tensor& tensor) {
  return tensor.storage().unsafeGetStorageImpl();
}

}  // namespace gpuops
