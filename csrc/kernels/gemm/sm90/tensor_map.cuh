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
  // Blocks that share an operand each load a part of every box.
  // A streamed operand is read once. L2 then fetches two steps of K at a time, which memory
  // prefers.
  static MappedOperand of(const Operand& operand, int box_lines, int sharers = 1,
                          bool is_streamed = false);

  struct Corner {
    int32_t line, k, part, batch_inner, batch_outer;
  };

  // Loads Lines lines of one stage. With `shared`, the blocks of a pair each load half for both.
  // With `half_gap`, the second half of the lines starts that far after the first, and the map must
  // have been made for half the lines, unless it is shared.
  template <int Lines>
  GPUOPS_DEVICE void load(uint32_t to, const Corner& at, uint32_t barrier, bool shared = false,
                          int half_gap = 0) const {
    const int32_t inner = follows_batch[0] ? at.batch_inner : 0;
    const int32_t outer = follows_batch[1] ? at.batch_outer : 0;
    const int rank = shared ? blockIdx.x % 2 : 0;
    const auto load_from = [&](int row, int32_t x, int32_t y) {
      const Coordinates coordinates{x, y, at.part, inner, outer};
      shared ? tma_load_multicast(to + row * 128, map, coordinates, barrier)
             : tma_load(to + row * 128, map, coordinates, barrier);
    };
    const auto line_at = [&](int line) {
      return at.line + line + (half_gap && line >= Lines / 2 ? half_gap - Lines / 2 : 0);
    };
    if (is_k_major) {
      load_from(rank * Lines / 2, at.k, line_at(rank * Lines / 2));
      if (half_gap && !shared) load_from(Lines / 2, at.k, line_at(Lines / 2));
      return;
    }
#pragma unroll
    for (int line = 0; line < Lines; line += 64)
      load_from(line + rank * kBlockK / 2, line_at(line), at.k + rank * kBlockK / 2);
  }
};

// The result, if TMA can write it, in boxes of one warp's rows.
struct MappedResult {
  CUtensorMap map;
  bool is_mapped;

  static MappedResult of(const GemmLaunch& gemm);

  GPUOPS_DEVICE const CUtensorMap* get() const { return is_mapped ? &map : nullptr; }
};

}  // namespace gpuops::kernels::sm90
