// The Hopper kernels as host code sees them.
#pragma once

#include "kernels/launch.h"
#include "plan/gemm/sm90.h"

namespace gpuops::kernels::sm90 {

template <class Visit>
auto with_tensor_core_type(DType dtype, Visit&& visit) {
  return with_type<Float16, BFloat16, float>(dtype, visit);
}

// Calls visit() with the one of the listed shapes that `shape` names, as a constant.
template <int... Shapes, class Visit>
void with_shape(int shape, Visit&& visit) {
  if (!((shape == Shapes && (visit(std::integral_constant<int, Shapes>{}), true)) || ...))
    throw std::logic_error("gpuops: a kernel was given a tile that it is not built for");
}

// Device memory that a product needs beside its operands.
struct Scratch {
  // Null without splits.
  char* partials;
  // float32: set if some sum overflowed the parts, and was written as NaN.
  uint32_t* needs_repair;
};

void multiply_on_tensor_cores(const GemmLaunch& gemm, const Operand& a, const Operand& b,
                              const Sm90Plan& plan, const Scratch& scratch, const Chip& chip,
                              Stream stream);

// a is K-major.
void multiply_fused(const GemmLaunch& gemm, const Fusion& fusion, const Operand& a,
                    const Operand& b, const Sm90Plan& plan, const Chip& chip, Stream stream);

// An operand that is cut into groups has contiguous rows.
struct GroupedLaunch {
  const GroupedGemm& job;
  Fusion fusion;
  Operand a, b;
  int shape;
  GroupTable table;
  uint32_t* needs_repair;
  Chip chip;
  Stream stream;
};

void multiply_group_rows(const GroupedLaunch& launch);
void multiply_group_rows_fused(const GroupedLaunch& launch);
void sum_group_outer_products(const GroupedLaunch& launch);

void multiply_gemv(const GemmLaunch& gemm, const Chip& chip, Stream stream);

void clear_flag(uint32_t* flag, Stream stream);

// Writes each float32 value of `source`, given as [lines, K], as three bfloat16 parts.
void split_bf16x3(const Matrix& source, const int64_t (&batch_stride)[kBatchAxes],
                  const Operand& parts, Stream stream);

}  // namespace gpuops::kernels::sm90
