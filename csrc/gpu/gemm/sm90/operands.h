// Brings operands into a form that Hopper's copy engine can read.
#pragma once

#include "gpu/queue.h"
#include "kernels/gemm/sm90/launch.h"

namespace gpuops::gpu::hopper {

// Owns the workspace of one product.
class Preparation {
 public:
  Preparation(Number number, const Queue& queue);

  // Operand kA or kB: in place if it is aligned, else a padded copy, or planes for float32.
  kernels::hopper::Operand operand(const GemmLaunch& gemm, GemmOperand which);

  // Likewise for an operand that is cut into groups, always with contiguous rows.
  kernels::hopper::Operand rows(const GroupedGemm& job, GemmOperand which);

  // Gathers the picked rows into a copy, and changes the job to match, if that is quicker. It is
  // when the operand needs a copy anyway, and few of its rows are picked.
  void gather_if_quicker(GroupedGemm& job);

  uint32_t* out_of_range() const { return out_of_range_; }

  kernels::hopper::Scratch scratch(const GemmLaunch& gemm, int splits);

 private:
  kernels::hopper::Operand copy_of(kernels::hopper::Operand operand, const Matrix& lines);
  char* allocate(int64_t bytes);

  const Number number_;
  const Queue& queue_;
  c10::SmallVector<at::Tensor, 4> held_;
  uint32_t* out_of_range_ = nullptr;
};

}  // namespace gpuops::gpu::hopper
