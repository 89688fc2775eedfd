#include "kernels/gemm/sm90/rows_job.cuh"

namespace gpuops::kernels::sm90 {

void multiply_group_rows_fused(const GroupedLaunch& launch) {
  with_type<Float16, BFloat16>(launch.job.gemm.dtypes[kA], [&](auto value) {
    using T = decltype(value);
    if (launch.fusion.is_backward()) {
      with_shape<kWideShape, kSquarePingPongShape>(launch.shape, [&](auto shape) {
        launch_grouped<Tile<T, shape>, RowsJob<Tile<T, shape>, GradientStore>>(launch);
      });
    } else {
      with_shape<kWideShape, kLowShape, kSquarePingPongShape>(launch.shape, [&](auto shape) {
        launch_grouped<Tile<T, shape>, RowsJob<Tile<T, shape>, ActivationStore>>(launch);
      });
    }
  });
}

}  // namespace gpuops::kernels::sm90
