#include "ops/call.h"

#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <c10/util/safe_numerics.h>

#include "ops/out/out_tensors.h"

namespace gpuops {
namespace {

bool overflows(c10::SymIntArrayRef sizes, at::ScalarType dtype) {
  auto bytes = static_cast<int64_t>(c10::elementSize(dtype));
  bool overflowed = false;
  for (const c10::SymInt& size : sizes) {
    const auto known = size.maybe_as_int();
    if (!known || *known == 0) return false;
    overflowed |= c10::mul_overflows(bytes, *known, &bytes);
  }
  return overflowed;
}

int64_t bytes_reached(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return 0;
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  int64_t last = tensor.storage_offset();
  for (size_t d = 0; d < sizes.size(); ++d) last += (sizes[d] - 1) * strides[d];
  return (last + 1) * tensor.element_size();
}

}  // namespace

at::Tensor allocate_with_aten(c10::SymIntArrayRef sizes, at::ScalarType dtype, at::Device device,
                              at::MemoryFormat format) {
  return at::empty_symint(sizes, at::TensorOptions(device).dtype(dtype), format);
}

bool results_need_filling() { return at::globalContext().deterministicAlgorithms(); }

void Call::check_operand(const char* name, const at::Tensor& tensor,
                         const at::Tensor& first) const {
  TORCH_CHECK(tensor.defined(), *this, name, " must be a tensor, but is None");
  TORCH_CHECK_NOT_IMPLEMENTED(!tensor.is_nested() && !tensor.is_quantized(), *this, name,
                              " must be a plain strided tensor, but is ",
                              tensor.is_nested() ? "nested" : "quantized");
  TORCH_CHECK_NOT_IMPLEMENTED(tensor.layout() == at::kStrided, *this, name,
                              " must be a plain strided tensor, but has layout ", tensor.layout());
  TORCH_CHECK(tensor.device() == first.device(), *this,
              "all tensors must be on one device, but found ", first.device(), " and ",
              tensor.device());
  // A storage can shrink under its tensor, as when FSDP frees a parameter.
  TORCH_CHECK(
      !has_data() || bytes_reached(tensor) <= static_cast<int64_t>(tensor.storage().nbytes()),
      *this, name, " has shape ", tensor.sizes(), " and reaches ", bytes_reached(tensor),
      " bytes into its storage, which has only ", tensor.storage().nbytes());
}

int64_t Call::wrap_dim(int64_t dim, int64_t rank) const {
  TORCH_CHECK_INDEX(-rank <= dim && dim < rank, *this, "dim ", dim, " is out of range for ", rank,
                    rank == 1 ? " dimension" : " dimensions");
  return dim < 0 ? dim + rank : dim;
}

void Call::check_bytes(c10::SymIntArrayRef sizes, at::ScalarType dtype) const {
  TORCH_CHECK(!overflows(sizes, dtype), *this, "a ", name_of(dtype), " result of shape ", sizes,
              " has more than 2^63 bytes");
}

at::Tensor Call::result(c10::SymIntArrayRef sizes, at::ScalarType dtype, at::Device device,
                        at::MemoryFormat format) const {
  check_bytes(sizes, dtype);
  if (!out_tensors) return backend.allocate(sizes, dtype, device, format);
  at::Tensor out = out_tensors->take(*this, sizes, dtype);
  // A device without kernels says so when it allocates, and must not seem to have written.
  if (!has_data()) backend.allocate(sizes, dtype, device, format);
  return out;
}

void check_shape(const Call& call, const char* name, const at::Tensor& tensor,
                 c10::SymIntArrayRef shape, const char* layout) {
  const auto mismatch = [&] {
    return c10::str(call, name, " must be ", layout ? c10::str(layout, " = ") : "", shape,
                    ", but has shape ", tensor.sym_sizes());
  };
  TORCH_CHECK(tensor.dim() == static_cast<int64_t>(shape.size()), mismatch());
  for (size_t d = 0; d < shape.size(); ++d)
    TORCH_SYM_CHECK(tensor.sym_size(d).sym_eq(shape[d]), mismatch());
}

std::string name_of(at::ScalarType dtype) { return std::string(c10::getDtypeNames(dtype).first); }

std::optional<DType> dtype_of(at::ScalarType dtype) {
  switch (dtype) {
    case at::kHalf:
      return DType::kFloat16;
    case at::kBFloat16:
      return DType::kBFloat16;
    case at::kFloat:
      return DType::kFloat32;
    case at::kDouble:
      return DType::kFloat64;
    case at::kInt:
      return DType::kInt32;
    case at::kLong:
      return DType::kInt64;
    default:
      return std::nullopt;
  }
}

}  // namespace gpuops
