// ATen's operators on the emulated device, whose memory the CPU's kernels can read.
#include <ATen/EmptyTensor.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "status.h"

namespace stand_in {
namespace {

using std::optional;

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

// On a card, the copies that the fallback makes would not happen.
thread_local int fallback_depth;

void wait_for_device() {
  check(fallback_depth ? emulator::device_status() : musaDeviceSynchronize());
}

at::Tensor empty(at::IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout>,
                 optional<at::Device> device, optional<bool>, optional<at::MemoryFormat> format) {
  const c10::DeviceGuard guard(device.value_or(kMusa));
  return at::detail::empty_generic(sizes, c10::GetAllocator(kMusa), kKeys,
                                   c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                         optional<at::ScalarType> dtype, optional<at::Layout>,
                         optional<at::Device> device, optional<bool>) {
  const c10::DeviceGuard guard(device.value_or(kMusa));
  return at::detail::empty_strided_generic(sizes, strides, c10::GetAllocator(kMusa), kKeys,
                                           c10::dtype_or_default(dtype));
}

at::Tensor on_cpu(const at::Tensor& tensor) {
  if (!tensor.is_privateuseone()) return tensor;
  at::Tensor alias = at::from_blob(const_cast<void*>(tensor.const_data_ptr()), tensor.sizes(),
                                   tensor.strides(), at::TensorOptions(tensor.dtype()));
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

at::Tensor& copy(at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  const bool involves_host = to.is_cpu() || from.is_cpu();
  involves_host && !non_blocking ? wait_for_device() : check(emulator::device_status());
  on_cpu(to).copy_(on_cpu(from));
  return to;
}

at::Tensor copy_and_resize(const at::Tensor& from, const at::Tensor& to) {
  if (to.sizes() != from.sizes()) to.resize_(from.sizes());
  return to.copy_(from);
}

at::Scalar read_scalar(const at::Tensor& tensor) {
  wait_for_device();
  return on_cpu(tensor).item();
}

// For operators whose CPU kernels only change a tensor's shape or storage.
void run_in_place(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const at::Tensor& self = torch::jit::peek(*stack, 0, op.schema().arguments().size()).toTensor();
  const c10::DeviceGuard guard(self.device());
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

void run_on_copies(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  TORCH_CHECK_NOT_IMPLEMENTED(op.operator_name().getNamespace() == "aten", op.operator_name(),
                              " has no kernel for this device, and only ATen may use the CPU's");
  struct Depth {
    Depth() { ++fallback_depth; }
    ~Depth() { --fallback_depth; }
  } depth;
  at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
}

// The real addmm and baddbmm do not broadcast a vector of one value.
void run_with_bias(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  const at::Tensor &bias = arguments[0].toTensor(), &b = arguments[2].toTensor();
  TORCH_CHECK(bias.dim() != 1 || bias.size(0) == b.size(-1), op.operator_name(),
              " needs a bias with a value for each column, not one of shape ", bias.sizes());
  run_on_copies(op, stack);
}

void run_sparse_in_place(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::SparseCPU), stack);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  for (const char* name : {"addmm", "addmm.out", "baddbmm", "baddbmm.out"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<run_with_bias>());
  }
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("copy_", copy);
  library.impl("_copy_from_and_resize", copy_and_resize);
  library.impl("_local_scalar_dense", read_scalar);
  for (const char* name : {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real",
                           "view_as_complex", "resize_", "is_set_to", "set_.source_Tensor",
                           "set_.source_Storage", "set_.source_Storage_storage_offset"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<run_in_place>());
  }
}

// Only the parts of a sparse tensor, and no arithmetic on it.
TORCH_LIBRARY_IMPL(aten, SparsePrivateUse1, library) {
  for (const char* name : {"_sparse_coo_tensor_with_dims_and_tensors", "_indices", "_values",
                           "_nnz", "sparse_dim", "dense_dim", "is_coalesced", "_coalesced_"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<run_sparse_in_place>());
  }
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_copies>());
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

}  // namespace
}  // namespace stand_in
