// Finds where each tile starts. plan/reduce/segment_launch.h has the design.
#include "kernels/common/pdl.h"
#include "kernels/reduce/merge_path.cuh"

namespace gpuops::kernels {
namespace {

constexpr int kThreads = 64;

__global__ void __launch_bounds__(kThreads)
    cut_kernel(const __grid_constant__ Groups groups, uint32_t tiles, uint32_t steps,
               TileStart* starts) {
  const uint32_t tile = blockIdx.x * kThreads + threadIdx.x;
  pdl_wait();
  if (tile >= tiles) return;
  starts[tile] = find_start(groups, tile * steps);
}

}  // namespace

void cut_merge_path(const Groups& groups, const SegmentPlan& plan, char* workspace, Stream stream) {
  launch_pdl(cut_kernel, ceil_div(plan.tiles.divisor, kThreads), kThreads, stream, groups,
             plan.tiles.divisor, plan.steps, reinterpret_cast<TileStart*>(workspace));
}

}  // namespace gpuops::kernels
