// Finds where each tile starts. plan/reduce/segment_launch.h has the design.
#include "kernels/common/pdl.h"
#include "kernels/launch.h"

namespace gpuops::kernels {
namespace {

constexpr int kThreads = 64;

__global__ void __launch_bounds__(kThreads)
    cut_kernel(const Groups groups, uint32_t tiles, uint32_t steps, TileStart* starts) {
  const uint32_t tile = blockIdx.x * kThreads + threadIdx.x, step = tile * steps;
  pdl_wait();
  if (tile >= tiles) return;
  // The offsets are not checked yet.
  const auto steps_before = [&](uint32_t g) { return smaller(groups.start(g), groups.rows()) + g; };
  uint32_t group = last_at_most(smaller(groups.count, step) + 1, step, steps_before);
  const uint32_t entry = smaller(step - group, groups.rows());
  // A group ends in the tile that has its last entry.
  group += group < groups.count && groups.end(group) == entry && groups.start(group) < entry;
  starts[tile] = {group, entry};
}

}  // namespace

void cut_merge_path(const Groups& groups, const SegmentPlan& plan, char* workspace, Stream stream) {
  launch_pdl(cut_kernel, ceil_div(plan.tiles.divisor, kThreads), kThreads, stream, groups,
             plan.tiles.divisor, plan.steps, reinterpret_cast<TileStart*>(workspace));
}

}  // namespace gpuops::kernels
