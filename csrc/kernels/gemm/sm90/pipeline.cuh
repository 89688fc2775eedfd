// A block's shared memory: a pipeline of stages that one warpgroup fills and the others multiply.
#pragma once

#include "kernels/gemm/sm90/wgmma.cuh"
#include "plan/gemm/sm90.h"

namespace gpuops::kernels::sm90 {

constexpr int kSm90SharedBytes = 227 << 10;

constexpr int kProducerWarps = kWarpGroup / kWarp;

// Each consumer warp rounds its 16 rows into buffers 64 columns wide, and fills one while TMA
// drains the other.
constexpr int kWarpRows = 16, kBoxColumns = 64;
constexpr int kWarpBufferBytes = kWarpRows * 128, kBuffersPerWarp = 2;

// T is the type of the result. float32 is multiplied as its bf16x3 split.
template <class T, int Shape>
struct Tile {
  using Result = T;
  static constexpr bool kIsFloat = std::is_same_v<T, float>;
  using Half = std::conditional_t<kIsFloat, BFloat16, T>;
  static constexpr int kParts = kIsFloat ? kBf16x3Parts : 1;

  static constexpr int kRows = kTileShapes[Shape].rows, kColumns = kTileShapes[Shape].columns;
  static constexpr bool kIsPingPong = kTileShapes[Shape].is_ping_pong;
  static constexpr int kConsumerWarps = kRows / kWarpRows;
  // Blocks of 64 rows that one warpgroup multiplies, and the warps that read each stage.
  static constexpr int kRowBlocks = kIsPingPong ? kRows / 64 : 1;
  static constexpr int kReadingWarps = kConsumerWarps / kRowBlocks;
  static constexpr int kThreads = kWarpGroup + kConsumerWarps * kWarp;

  static constexpr int kBlocksAtOnce = blocks_at_once(kTileShapes[Shape]);

  static constexpr int kABytes = kRows * 128, kStageBytes = kABytes + kColumns * 128;
  static constexpr int kBufferBytes =
      kIsFloat ? 0 : kConsumerWarps * kBuffersPerWarp * kWarpBufferBytes;
  // The buffers come first, then the barriers, then as many stages as fit.
  static constexpr int kStagesAt = kBufferBytes + 1024;

  // When blocks share an SM, the driver keeps 1 KiB for each.
  static constexpr int stages(int blocks_at_once) {
    return ((kSm90SharedBytes + 1024) / blocks_at_once - 1024 - kStagesAt) / kStageBytes;
  }
  static constexpr int shared_bytes(int stages) { return kStagesAt + stages * kStageBytes; }

  static_assert(kStageBytes % 1024 == 0, "the swizzle repeats every 1024 bytes");
};

// Every thread keeps its own place in the pipeline, and carries it from tile to tile.
template <class Tile>
class Pipeline {
 public:
  GPUOPS_DEVICE Pipeline(const void* shared, uint32_t stages, uint32_t cluster)
      : base_(shared_address(shared)),
        stages_(stages),
        cluster_(cluster),
        released_(mapa(empty(0), lane() & (cluster - 1))) {}

  // The whole block, and its partner in a cluster, must call this.
  GPUOPS_DEVICE void set_up(uint32_t producer_arrivals) const {
    if (threadIdx.x < stages_) {
      mbarrier_init(full(threadIdx.x), producer_arrivals);
      mbarrier_init(empty(threadIdx.x), Tile::kReadingWarps * cluster_);
      fence_mbarrier_init();
    }
    __syncwarp();
    cluster_ > 1 ? cluster_sync() : __syncthreads();
  }

  struct Stage {
    uint32_t number, a, b, full;
  };

  // In the first phase, a new barrier lets the wait for the phase before pass at once.
  GPUOPS_DEVICE Stage wait_to_fill() {
    mbarrier_wait(empty(stage_), phase_ ^ 1);
    return advance();
  }

  GPUOPS_DEVICE Stage wait_to_read() {
    mbarrier_wait(full(stage_), phase_);
    return advance();
  }

  // Each consumer warp tells every block that loads into this one.
  GPUOPS_DEVICE void release(uint32_t stage) const {
    mbarrier_arrive_if(lane() < cluster_, released_ + stage * 16);
  }

  // For a consumer that has no use for the next stages.
  GPUOPS_DEVICE void pass_over(int stages) {
#pragma unroll 1
    for (int s = 0; s < stages; ++s) {
      const uint32_t stage = wait_to_read().number;
      __syncwarp();
      release(stage);
    }
  }

  // Ping-pong: waits until the other warpgroup has started all the products of its tile, and moves
  // past that tile's stages. Waiting for a stage any sooner could mistake its phase.
  GPUOPS_DEVICE void take_over(int warpgroup, uint32_t stages) {
    bar_sync(1 + warpgroup, 2 * kWarpGroup);
    stage_ += stages;
    phase_ ^= stage_ / stages_ % 2;
    stage_ %= stages_;
  }

  // A block must not exit while its partner may still signal it.
  GPUOPS_DEVICE void wait_for_partner() {
    for (uint32_t s = 0; cluster_ > 1 && s < stages_; ++s) wait_to_fill();
  }

 private:
  GPUOPS_DEVICE uint32_t full(uint32_t stage) const {
    return base_ + Tile::kBufferBytes + stage * 16;
  }
  GPUOPS_DEVICE uint32_t empty(uint32_t stage) const { return full(stage) + 8; }

  GPUOPS_DEVICE Stage advance() {
    const uint32_t a = base_ + Tile::kStagesAt + stage_ * Tile::kStageBytes;
    const Stage current{stage_, a, a + Tile::kABytes, full(stage_)};
    if (++stage_ == stages_) stage_ = 0, phase_ ^= 1;
    return current;
  }

  const uint32_t base_, stages_, cluster_, released_;
  uint32_t stage_ = 0, phase_ = 0;
};

}  // namespace gpuops::kernels::sm90
