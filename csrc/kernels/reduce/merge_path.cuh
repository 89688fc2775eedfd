// The search along the merged path. plan/reduce/segment_launch.h has the design.
#pragma once

#include "kernels/common/vendor.h"
#include "kernels/launch.h"

namespace gpuops::kernels {
namespace {

GPUOPS_DEVICE TileStart find_start(const Groups& groups, uint32_t step) {
  // The offsets are not checked yet.
  const auto search = [&](auto type) {
    return last_at_most_8ary(smaller(groups.count, step) + 1, step, [&](uint32_t g) {
      const int64_t start =
          *reinterpret_cast<const decltype(type)*>(groups.ends.data + (g - 1) * groups.stride);
      return smaller(start, groups.rows()) + g;
    });
  };
  uint32_t group = groups.ends.is_int64 ? search(int64_t{}) : search(int32_t{});
  const uint32_t entry = smaller(step - group, groups.rows());
  // A group ends in the tile that has its last entry.
  group += group < groups.count && groups.end(group) == entry && groups.start(group) < entry;
  return {group, entry};
}

}  // namespace
}  // namespace gpuops::kernels
