// One call of an operator: its name for errors, its device, and where its results go.
#pragma once

#include "base/dtype.h"
#include "ops/backend.h"

namespace gpuops {

using Shape = c10::SmallVector<c10::SymInt, 6>;

// Refused before anything is allocated, so that a mistaken count cannot exhaust the machine.
constexpr int64_t kMaxTensors = int64_t{1} << 20;

class OutTensors;

struct Call {
  std::string_view op;
  Backend backend;
  // Set for a call with out=.
  OutTensors* out_tensors = nullptr;

  bool has_data() const { return backend.kernels != nullptr; }
  const Kernels& kernels() const { return *backend.kernels; }

  // Checks that `tensor` is an ordinary strided tensor, on the device of `first`.
  void check_operand(const char* name, const at::Tensor& tensor, const at::Tensor& first) const;

  // `dim` counted from the front, among `rank` dimensions.
  int64_t wrap_dim(int64_t dim, int64_t rank) const;

  // result() calls this. It comes before any limit that only some devices have.
  void check_bytes(c10::SymIntArrayRef sizes, at::ScalarType dtype) const;

  // A new tensor, or the next one of the out tensors, which may have any strides.
  at::Tensor result(c10::SymIntArrayRef sizes, at::ScalarType dtype, at::Device device,
                    at::MemoryFormat format = at::MemoryFormat::Contiguous) const;
};

// `layout` explains the shape to the user: "[G, N]".
void check_shape(const Call& call, const char* name, const at::Tensor& tensor,
                 c10::SymIntArrayRef shape, const char* layout = nullptr);

// For sizes that are known: a tensor that the call makes for itself.
inline at::Tensor temporary(const Call& call, at::IntArrayRef sizes, at::ScalarType dtype,
                            at::Device device) {
  return Call{call.op, call.backend}.result(c10::fromIntArrayRefSlow(sizes), dtype, device);
}

// Starts every error message.
inline std::ostream& operator<<(std::ostream& stream, const Call& call) {
  return stream << "gpuops::" << call.op << ": ";
}

// "float32" rather than ATen's "Float".
std::string name_of(at::ScalarType dtype);

// Kernels take plain addresses. Reading through this keeps a copy-on-write input shared.
inline char* readable(const at::Tensor& tensor) {
  return static_cast<char*>(const_cast<void*>(tensor.const_data_ptr()));
}

inline char* writable(const at::Tensor& tensor) {
  return static_cast<char*>(tensor.mutable_data_ptr());
}

std::optional<DType> dtype_of(at::ScalarType dtype);

}  // namespace gpuops
