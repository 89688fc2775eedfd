#include "ops/gemm/multiplier.h"

#include <ATen/TensorUtils.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/baddbmm.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/mm.h>
#include <c10/util/strides.h>

#include <cstdlib>

#include "ops/diagnostics.h"

namespace gpuops {
namespace {

at::Tensor reshaped(const at::Tensor& tensor, at::IntArrayRef shape) {
  if (tensor.sizes().equals(shape)) return tensor;
  return tensor.is_contiguous() ? bare_view(tensor, shape, c10::contiguous_strides(shape))
                                : tensor.reshape(shape);
}

// `matrices` broadcast to the result's batch, as [batch, rows, columns].
at::Tensor with_flat_batch(const at::Tensor& matrices, const at::Tensor& result, int64_t rows,
                           int64_t columns) {
  at::DimVector shape(result.sizes().begin(), result.sizes().end() - 2);
  const int64_t batch = c10::multiply_integers(shape);
  shape.append({rows, columns});
  return reshaped(matrices.sizes().equals(shape) ? matrices : matrices.expand(shape),
                  {batch, rows, columns});
}

// cuBLAS refuses some strides that an out= tensor may have, even on a side of length 1.
bool has_usual_strides(const at::Tensor& result) {
  return result.strides().equals(c10::contiguous_strides(result.sizes()));
}

// Calls write(folded), with the result's batch folded into `shape`, through a copy if need be.
template <class Write>
void write_folded(const at::Tensor& result, at::IntArrayRef shape, const Write& write) {
  if (has_usual_strides(result)) return write(reshaped(result, shape));
  const at::Tensor folded = result.new_empty(shape);
  write(folded);
  result.copy_(folded.view(result.sizes()));
}

}  // namespace

Multiplier chosen_multiplier(const Call& call) {
  const char* value = std::getenv("GPUOPS_MATMUL");
  const std::string_view name = value && *value ? value : "auto";
  if (name == "auto") return Multiplier::kAuto;
  if (name == "native") return Multiplier::kNative;
  if (name == "invariant") return Multiplier::kInvariant;
  TORCH_CHECK_VALUE(name == "torch", call,
                    "GPUOPS_MATMUL must be 'auto', 'native', 'invariant' or 'torch', not '", name,
                    "'");
  return Multiplier::kTorch;
}

void check_factor(const Call& call, const char* name, const at::Tensor& operand,
                  const at::Tensor& first) {
  call.check_operand(name, operand, first);
  const at::ScalarType dtype = operand.scalar_type();
  TORCH_CHECK(dtype == first.scalar_type(), call, "all operands must have one dtype, but found ",
              name_of(first.scalar_type()), ", and ", name_of(dtype), " in ", name);
  TORCH_CHECK(c10::isFloatingType(dtype) && dtype_of(dtype), call, name,
              " must be float16, bfloat16, float32 or float64, not ", name_of(dtype));
}

void multiply_matrices_with_aten(const at::Tensor& a, const at::Tensor& b, const at::Tensor& bias,
                                 at::Tensor result) {
  bias.defined() ? at::addmm_out(result, bias, a, b) : at::mm_out(result, a, b);
}

void multiply_with_aten(const at::Tensor& a, const at::Tensor& b, const at::Tensor& bias,
                        const at::Tensor& result) {
  // torch_musa refuses a bias of shape [1], and takes a scalar.
  if (bias.defined() && bias.dim() > 0 && bias.numel() == 1) {
    return multiply_with_aten(a, b, bare_view(bias, {}, {}), result);
  }
  note_kernel("aten");
  if (result.dim() == 2 && has_usual_strides(result))
    return multiply_matrices_with_aten(a, b, bias, result);
  const int64_t m = result.size(-2), n = result.size(-1), k = a.size(-1);
  const int64_t rows = result.numel() / n;
  // bmm may copy a shared b for every entry of the batch.
  if (c10::multiply_integers(b.sizes().begin(), b.sizes().end() - 2) == 1) {
    const bool per_row = bias.defined() && bias.dim() > 1 && result.dim() > 2;
    return write_folded(result, {rows, n}, [&](const at::Tensor& matrix) {
      multiply_matrices_with_aten(reshaped(a, {rows, k}), reshaped(b, {k, n}),
                                  per_row ? bias.expand(result.sizes()).reshape({rows, n}) : bias,
                                  matrix);
    });
  }
  const at::Tensor left = with_flat_batch(a, result, m, k),
                   right = with_flat_batch(b, result, k, n);
  write_folded(result, {rows / m, m, n}, [&](at::Tensor batched) {
    bias.defined()
        ? at::baddbmm_out(batched, bias.dim() <= 2 ? bias : with_flat_batch(bias, result, m, n),
                          left, right)
        : at::bmm_out(batched, left, right);
  });
}

}  // namespace gpuops
