#include "kernels/gemm/sm90/dense_job.cuh"
#include "kernels/gemm/sm90/fused_stores.cuh"

namespace gpuops::kernels::sm90 {

void multiply_fused(const DenseLaunch& launch) {
  with_type<Float16, BFloat16>(launch.gemm.dtypes[kA], [&](auto value) {
    with_tile<kFusedUse>(launch.plan.tile, [&](auto tile) {
      launch_dense<Tile<decltype(value), tile>, ActivationStore>(launch);
    });
  });
}

}  // namespace gpuops::kernels::sm90
