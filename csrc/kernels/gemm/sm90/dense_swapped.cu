#include "kernels/gemm/sm90/dense_job.cuh"

namespace gpuops::kernels::sm90 {

void multiply_swapped(const DenseLaunch& launch) {
  with_type<Float16, BFloat16>(launch.gemm.dtypes[kA], [&](auto value) {
    with_tile<kSwappedUse>(launch.plan.tile, [&](auto tile) {
      launch_dense<Tile<decltype(value), tile>, SwappedStore>(launch);
    });
  });
}

}  // namespace gpuops::kernels::sm90
