#include "kernels/gemm/sm90/dense_job.cuh"

namespace gpuops::kernels::sm90 {

void multiply_on_tensor_cores(const GemmLaunch& gemm, const Operand& a, const Operand& b,
                              const Sm90Plan& plan, const Scratch& scratch, const Chip& chip,
                              Stream stream) {
  (gemm.dtype == DType::kFloat16 ? launch_dense_in_shape<Float16>
   : gemm.dtype == DType::kBFloat16
       ? launch_dense_in_shape<BFloat16>
       : launch_dense<float, kFloatTileShape>)(gemm, a, b, plan, scratch, chip, stream);
}

}  // namespace gpuops::kernels::sm90
