// How long a product takes on an sm_90 chip, in microseconds.
#pragma once

#include "plan/gemm/sm90.h"

namespace gpuops {

// What divides the address and every stride of an operand, in bytes. 1 if no side is contiguous.
uint64_t alignment_of(const GemmLaunch& gemm, GemmOperand which);
double values_in(const GemmLaunch& gemm, GemmOperand which);
double products_in(const GemmLaunch& gemm);

// Of one product on the tensor-core kernel, with the sum of its splits, and without any preparing
// of its operands.
class Sm90Timing {
 public:
  Sm90Timing(const GemmLaunch& gemm, Activation activation, const Chip& chip);

  double of(const Sm90Plan& plan) const;

 private:
  double step(const Sm90Plan& plan, double active_blocks, double blocks_on_sm) const;
  double store(const Sm90Plan& plan) const;
  double launch(const Sm90Plan& plan) const;

  const GemmLaunch& gemm_;
  const Activation activation_;
  const Chip& chip_;
  const Sm90Costs& costs_;
  const double values_[4], line_weight_[2];  // by GemmOperand
};

// What an activation adds as a pass of its own, over sums of that size.
double activation_time(const GemmLaunch& gemm, Activation activation, int sum_bytes,
                       const Chip& chip);

// For products that are small enough for the SIMT kernel.
double least_cublas_time(const GemmLaunch& gemm, bool allows_tf32, const Chip& chip);

}  // namespace gpuops
