// The Hopper kernels as host code sees them.
#pragma once

#include "kernels/launch.h"
#include "plan/gemm/sm90.h"

namespace gpuops::kernels::hopper {

// Half-type values, as [lines, depth], that the copy engine can read: the address and every stride
// are multiples of 16 bytes. Strides are in elements, and 0 along a batch axis that shares them.
struct Operand {
  char* data;
  int64_t lines, depth;
  bool is_deep;  // contiguous along the depth, else along the lines
  int64_t pitch;
  int64_t plane_stride;  // 0 with one plane
  int64_t batch_size[kBatchAxes], batch_stride[kBatchAxes];
};

// Device memory that a product needs beside its operands.
struct Scratch {
  // Null without splits.
  char* partials;
  // float32: set if some sum overflowed the planes, and was written as NaN.
  uint32_t* out_of_range;
};

void multiply_on_tensor_cores(const GemmLaunch& gemm, const Operand& a, const Operand& b,
                              const TensorPlan& plan, const Scratch& scratch, const Chip& chip,
                              Stream stream);

// In both, an operand that is cut into groups has contiguous rows.
void multiply_group_rows(const GroupedGemm& job, const Operand& a, const Operand& b, int shape,
                         const GroupTable& table, uint32_t* out_of_range, const Chip& chip,
                         Stream stream);
void sum_group_outer_products(const GroupedGemm& job, const Operand& a, const Operand& b, int shape,
                              const GroupTable& table, uint32_t* out_of_range, const Chip& chip,
                              Stream stream);

void multiply_by_dots(const GemmLaunch& gemm, Stream stream);

void clear_flag(uint32_t* flag, Stream stream);

// Writes each float32 value of `source`, given as [lines, depth], as three bfloat16 planes.
void split_into_planes(const Matrix& source, const int64_t (&batch_stride)[kBatchAxes],
                       const Operand& planes, Stream stream);

}  // namespace gpuops::kernels::hopper
