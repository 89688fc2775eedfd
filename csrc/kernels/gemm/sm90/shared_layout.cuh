// How a block divides its shared memory: barriers first, then stages, then the store's buffers.
#pragma once

#include "kernels/gemm/sm90/ptx.cuh"

namespace gpuops::kernels::sm90 {

struct SharedLayout {
  static constexpr int kStagesAt = 1024;  // which is where the swizzle repeats
  static constexpr int kMaxStages = 16;   // more hide no more latency

  uint32_t stages, stage_bytes, a_bytes;
  uint32_t buffers_at, bytes;

  // For stages and buffers. When blocks share an SM, the driver keeps 1 KiB for each.
  static constexpr int room(int blocks_at_once) {
    return (228 << 10) / blocks_at_once - 1024 - kStagesAt;
  }

  // As many stages as fit. Memory that few `fills` leave free lets the next kernel start early.
  template <class Tile>
  static SharedLayout of(int a_lines, int b_lines, int buffer_bytes, int64_t fills,
                         int blocks_at_once) {
    static_assert(room(Tile::kBlocksAtOnce) >=
                  larger(2 * Tile::kParts, 3) * Tile::kStageBytes + Tile::kBufferBytes);
    const uint32_t a_bytes = round_up(a_lines, 8) * 128, stage_bytes = a_bytes + b_lines * 128;
    const int fitting = (room(blocks_at_once) - buffer_bytes) / stage_bytes;
    const uint32_t stages = smaller(smaller(fitting, kMaxStages), fills);
    const uint32_t buffers_at = kStagesAt + stages * stage_bytes;
    return {stages, stage_bytes, a_bytes, buffers_at, buffers_at + buffer_bytes};
  }
};

}  // namespace gpuops::kernels::sm90
