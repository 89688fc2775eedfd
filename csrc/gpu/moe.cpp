#include "gpu/gemm/families.h"
#include "ops/diagnostics.h"
#include "plan/gemm/sm80.h"

namespace gpuops::gpu {

void run(const CombineJob& job, const Queue& queue) {
  note_kernel("combine");
  kernels::combine(job, queue.stream);
}

bool run_fused(const DecodeJob& job, const Queue& queue) {
  if constexpr (kernels::kHasCudaTwins) {
    if (queue.chip.family != GemmFamily::kSimt && is_half(job.dtype) && suits_decoding(job.up) &&
        suits_decoding(job.down)) {
      note_kernel("sm80_decode");
      const int leading_step = queue.chip.family == GemmFamily::kSm80 ? kSm80StepK : 0;
      return kernels::decode_experts(job, leading_step, queue.chip, queue.stream), true;
    }
  }
  return false;
}

}  // namespace gpuops::gpu
