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
  const auto search = [&](auto type) {
    return last_at_most_wide(smaller(groups.count, step) + 1, step, [&](uint32_t g) {
      const int64_t start =
          *reinterpret_cast<const decltype(type)*>(groups.ends.data + (g - 1) * groups.stride);
      return smaller(start, groups.rows()) + g;
    });
  };
  uint32_t group = groups.ends.is_int64 ? search(int64_t{}) : search(int32_t{});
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
