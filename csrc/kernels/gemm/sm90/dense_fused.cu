#include "kernels/gemm/sm90/dense_job.cuh"
#include "kernels/gemm/sm90/fused_stores.cuh"

namespace gpuops::kernels::sm90 {

void multiply_fused(const GemmLaunch& gemm, const Fusion& fusion, const Operand& a,
                    const Operand& b, const Sm90Plan& plan, const Chip& chip, Stream stream) {
  with_type<Float16, BFloat16>(gemm.dtypes[kA], [&](auto value) {
    with_shape<kWideShape, kLowShape, kWidePingPongShape, kSquarePingPongShape>(
        plan.shape, [&](auto shape) {
          launch_dense<decltype(value), shape, ActivationStore>(gemm, a, b, plan, {}, chip, stream,
                                                                fusion);
        });
  });
}

}  // namespace gpuops::kernels::sm90
