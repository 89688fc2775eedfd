#include "kernels/gemm/sm90/rows_job.cuh"

namespace gpuops::kernels::sm90 {

template <class Tile>
using PlainRowsJob = RowsJob<Tile, TileStore>;

void multiply_group_rows(const GroupedLaunch& launch) { launch_plain<PlainRowsJob>(launch); }

}  // namespace gpuops::kernels::sm90
