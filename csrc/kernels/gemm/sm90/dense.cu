#include "kernels/gemm/sm90/dense_job.cuh"

namespace gpuops::kernels::sm90 {

void multiply_plain(const DenseLaunch& launch) {
  with_tensor_core_type(launch.gemm.dtypes[kA], [&](auto value) {
    using T = decltype(value);
    with_tile<std::is_same_v<T, float> ? kFloat32Use : kPlainUse>(
        launch.plan.tile, [&](auto tile) { launch_dense<Tile<T, tile>, TileStore>(launch); });
  });
}

}  // namespace gpuops::kernels::sm90
