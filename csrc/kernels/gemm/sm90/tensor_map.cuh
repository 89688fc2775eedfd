// Operands as TMA sees them.
#pragma once

#include "kernels/gemm/sm90/launch.h"
#include "kernels/gemm/sm90/wgmma.cuh"

namespace gpuops::kernels::sm90 {

struct MappedOperand {
  CUtensorMap map;
  bool is_k_major;
  bool follows_batch[kBatchAxes];  // else every product shares it

  // A K-major operand comes in one box of `box_lines` lines. Any other comes in boxes of 64.
  // A streamed operand is read once. L2 then fetches two steps of K at a time, which memory
  // prefers.
  static MappedOperand of(const Operand& operand, int box_lines, bool is_streamed = false);

  struct Corner {
    int32_t line, k, part, batch_inner, batch_outer;
  };

  GPUOPS_DEVICE Coordinates coordinates(const Corner& at) const {
    return {is_k_major ? at.k : at.line, is_k_major ? at.line : at.k, at.part,
            follows_batch[0] ? at.batch_inner : 0, follows_batch[1] ? at.batch_outer : 0};
  }

  // Loads one stage into this block, or into the cluster's `blocks`, as bits. With `half_gap`, the
  // second half of the lines starts that far after the first, and is a box of its own.
  GPUOPS_DEVICE void load(uint32_t to, int lines, const Corner& at, uint32_t barrier,
                          int half_gap = 0, uint16_t blocks = 0) const {
    const Coordinates corner = coordinates(at);
    const auto load_box = [&](int line, int down, int along) {
      const Coordinates box{corner.inner + along, corner.outer + down, corner.part,
                            corner.batch_inner, corner.batch_outer};
      blocks ? tma_load_multicast(to + line * 128, map, box, barrier, blocks)
             : tma_load(to + line * 128, map, box, barrier);
    };
    if (is_k_major) {
      load_box(0, 0, 0);
      if (half_gap) load_box(lines / 2, half_gap, 0);
      return;
    }
#pragma unroll
    for (int line = 0; line < 256 && line < lines; line += 64)
      load_box(line, 0, line + (half_gap && line >= lines / 2 ? half_gap - lines / 2 : 0));
  }
};

// The result, if TMA can write it, in boxes of 64 columns.
struct MappedResult {
  CUtensorMap map;
  bool is_mapped;

  static MappedResult of(const GemmLaunch& gemm, int box_rows);

  GPUOPS_DEVICE const CUtensorMap* get() const { return is_mapped ? &map : nullptr; }
};

}  // namespace gpuops::kernels::sm90
