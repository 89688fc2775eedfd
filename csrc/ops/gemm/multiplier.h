// What the matrix operators share: their dtypes, and who multiplies.
#pragma once

#include "ops/call.h"
#include "plan/gemm/grouped.h"
#include "torch_compat/tensors.h"

namespace gpuops {

// Reads GPUOPS_MATMUL, on every call, so that a program may change it as it runs.
Multiplier chosen_multiplier(const Call& call);

template <class Job>
Route route_of(const Call& call, Multiplier multiplier, const Job& job, const Fusion& fusion,
               at::Device device) {
  const bool is_fusable = fusion.activation.is_fusable();
  const Offer offer = call.kernels().offer(job, is_fusable ? fusion : Fusion{}, device);
  return choose_route(multiplier, {offer.fuses && is_fusable, offer.beats_library});
}

// For a quantised weight that is read as it is stored. Without one, that must be expanded first.
template <class Job>
std::optional<Route> packed_route_of(const Call& call, Multiplier multiplier, const Job& job,
                                     const PackedFactor& b, at::Device device) {
  const PackedOffer offer =
      multiplier == Multiplier::kTorch ? PackedOffer::kNone : call.kernels().offer(job, b, device);
  if (offer == PackedOffer::kNone) return std::nullopt;
  return offer == PackedOffer::kFused ? Route::kFused : Route::kUnfused;
}

// Checks that `operand` is a floating-point tensor with the dtype and device of `first`.
void check_factor(const Call& call, const char* name, const at::Tensor& operand,
                  const at::Tensor& first);

inline GemmDTypes dtypes_of(const at::Tensor& a, const at::Tensor& c) {
  const DType dtype = *dtype_of(a.scalar_type());
  return {{dtype, dtype, dtype, *dtype_of(c.scalar_type())}};
}

// result = a @ b + bias through ATen, for matrices. The result's rows are contiguous.
void multiply_matrices_with_aten(const at::Tensor& a, const at::Tensor& b, const at::Tensor& bias,
                                 at::Tensor result);
// The same, for operands of two or more dimensions, and a result with any strides.
void multiply_with_aten(const at::Tensor& a, const at::Tensor& b, const at::Tensor& bias,
                        const at::Tensor& result);

}  // namespace gpuops
