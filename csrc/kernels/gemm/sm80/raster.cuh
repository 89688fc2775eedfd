// The order in which blocks take tiles.
#pragma once

#include "kernels/common/vendor.h"

namespace gpuops::kernels::sm80 {

struct TilePlace {
  uint32_t m, n;
};

// The raster swizzle: tiles go along M for `swizzle` tiles, a power of two, before they go along N.
// The tiles in flight then form a block whose operands stay in L2.
GPUOPS_DEVICE TilePlace swizzled_raster(uint32_t tile, uint32_t tiles_m, FastDivider tiles_n,
                                        uint32_t swizzle) {
  const uint32_t first = tiles_n.divide(tile) & -swizzle,
                 height = smaller(swizzle, tiles_m - first);
  const uint32_t within = tile - first * tiles_n.divisor;
  return {first + within % height, within / height};
}

}  // namespace gpuops::kernels::sm80
