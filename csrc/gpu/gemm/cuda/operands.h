// Brings operands into a form that the tensor-core kernels can read.
#pragma once

#include "gpu/queue.h"
#include "plan/gemm/tensor_cores.h"

namespace gpuops::gpu {

// Owns the workspace of one product. Only the sm90 family takes float32.
class Preparation {
 public:
  Preparation(DType dtype, const Queue& queue) : dtype_(dtype), queue_(queue) {}

  // Operand kA or kB: in place if it is aligned, else a padded copy, or parts for float32.
  Operand operand(const GemmLaunch& gemm, GemmOperand which);

  // Likewise for an operand that is cut into groups, always with contiguous rows.
  Operand rows(const GroupedGemm& job, GemmOperand which);

  // Gathers the picked rows into a copy, and changes the job to match.
  void gather(GroupedGemm& job);
  // It is quicker when the operand needs a copy anyway, and few of its rows are picked.
  void gather_if_quicker(GroupedGemm& job);

  // A cleared flag for float32, and otherwise null.
  uint32_t* repair_flag();

  // Null without splits.
  char* partials(const GemmLaunch& gemm, int splits);
  char* allocate(int64_t bytes);

 private:
  Operand copy_of(Operand operand, const Matrix& lines);

  const DType dtype_;
  const Queue& queue_;
  c10::SmallVector<at::Tensor, 4> held_;
};

}  // namespace gpuops::gpu
