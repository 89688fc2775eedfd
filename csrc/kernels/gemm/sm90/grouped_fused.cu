#include "kernels/gemm/sm90/rows_job.cuh"

namespace gpuops::kernels::sm90 {

void multiply_group_rows_fused(const GroupedLaunch& launch) {
  with_type<Float16, BFloat16>(launch.job.gemm.dtypes[kA], [&](auto value) {
    using T = decltype(value);
    if (launch.fusion.is_backward()) {
      with_tile<kGradientUse>(launch.tile, [&](auto tile) {
        launch_grouped<Tile<T, tile>, RowsJob<Tile<T, tile>, GradientStore>>(launch);
      });
    } else {
      with_tile<kGroupedFusedUse>(launch.tile, [&](auto tile) {
        launch_grouped<Tile<T, tile>, RowsJob<Tile<T, tile>, ActivationStore>>(launch);
      });
    }
  });
}

}  // namespace gpuops::kernels::sm90
