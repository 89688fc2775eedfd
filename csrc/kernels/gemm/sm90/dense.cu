#include "kernels/gemm/sm90/dense_job.cuh"

namespace gpuops::kernels::sm90 {

void multiply_on_tensor_cores(const GemmLaunch& gemm, const Operand& a, const Operand& b,
                              const Sm90Plan& plan, const Scratch& scratch, const Chip& chip,
                              Stream stream) {
  with_tensor_core_type(gemm.dtypes[kA], [&](auto value) {
    if constexpr (std::is_same_v<decltype(value), float>) {
      launch_dense<float, kFloatTileShape>(gemm, a, b, plan, scratch, chip, stream);
    } else {
      static_assert(kTileShapeCount == 7);
      with_shape<0, 1, 2, 3, 4, 5, 6>(plan.shape, [&](auto shape) {
        launch_dense<decltype(value), shape>(gemm, a, b, plan, scratch, chip, stream);
      });
    }
  });
}

}  // namespace gpuops::kernels::sm90
