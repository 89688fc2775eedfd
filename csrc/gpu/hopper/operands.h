// Brings operands into a form that Hopper's copy engine can read.
#pragma once

#include "gpu/queue.h"
#include "kernels/hopper/launch.h"

namespace gpuops::gpu::hopper {

// Owns the workspace of one product.
class Preparation {
 public:
  Preparation(Number number, const Queue& queue);

  // Operand kA or kB: in place if it is aligned, else a padded copy, or planes for float32.
  kernels::hopper::Operand operand(const GemmLaunch& gemm, GemmOperand which);

  kernels::hopper::Scratch scratch(const GemmLaunch& gemm, int splits);

 private:
  char* allocate(int64_t bytes);

  const Queue& queue_;
  c10::SmallVector<at::Tensor, 4> held_;
  uint32_t* out_of_range_ = nullptr;
};

}  // namespace gpuops::gpu::hopper
