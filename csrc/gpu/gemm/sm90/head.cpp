// What Hopper's kernels for a loss's products need around them.
#include "gpu/gemm/sm90/head.h"

#include "gpu/gemm/cuda/operands.h"
#include "kernels/gemm/sm90/launch.h"
#include "ops/diagnostics.h"

namespace gpuops::gpu::sm90 {

void multiply_head(const HeadProduct& product, const Queue& queue) {
  const GemmLaunch& gemm = product.gemm;
  const Sm90Plan plan = plan_head_product(product, queue.chip);
  Preparation preparation(gemm.dtypes[kA], queue);
  const Fusion none{};
  const kernels::sm90::DenseLaunch launch{gemm,
                                          none,
                                          preparation.operand(gemm, kA),
                                          preparation.operand(gemm, kB),
                                          plan,
                                          preparation.partials(gemm, plan.splits),
                                          nullptr,
                                          queue.chip,
                                          queue.stream};
  note_kernel("sm90_head");
  kernels::sm90::multiply_head(launch, product);
  if (plan.splits > 1) kernels::sum_partials(gemm, launch.partials, plan.splits, queue.stream);
}

}  // namespace gpuops::gpu::sm90
