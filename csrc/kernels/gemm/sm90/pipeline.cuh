// A block's shared memory: a pipeline of stages that one warpgroup fills and the others multiply.
#pragma once

#include "kernels/gemm/sm90/shared_layout.cuh"
#include "kernels/gemm/sm90/wgmma.cuh"
#include "plan/gemm/sm90.h"

namespace gpuops::kernels::sm90 {

constexpr int kProducerWarps = kWarpGroup / kWarp;

// Each consumer warp rounds its 16 rows into buffers 64 columns wide, which TMA drains.
constexpr int kWarpRows = 16, kBoxColumns = 64;
constexpr int kWarpBufferBytes = kWarpRows * 128;

// T is the type of the result. float32 is multiplied as its bf16x3 split.
template <class T, int Number>
struct Tile {
  using Result = T;
  static constexpr bool kIsFloat = std::is_same_v<T, float>;
  using Half = std::conditional_t<kIsFloat, BFloat16, T>;
  static constexpr int kParts = kIsFloat ? kBf16x3Parts : 1;

  static constexpr int kRows = kSm90Tiles[Number].shape.rows,
                       kColumns = kSm90Tiles[Number].shape.columns;
  static constexpr bool kIsPingPong = kSm90Tiles[Number].shape.is_ping_pong;
  // Blocks of 64 rows that one warpgroup multiplies, and the warps that read each stage.
  static constexpr int kRowBlocks = kIsPingPong ? kRows / 64 : ceil_div(kRows, 3 * 64);
  static constexpr int kReadingWarps = kRows / kWarpRows / kRowBlocks;
  static constexpr int kConsumerWarps = kIsPingPong ? 2 * kReadingWarps : kReadingWarps;
  static constexpr int kThreads = kWarpGroup + kConsumerWarps * kWarp;

  static constexpr int kBlocksAtOnce = kSm90Tiles[Number].blocks_at_once();
  static constexpr bool kStagesSums = kSm90Tiles[Number].stages_sums();

  static constexpr int kABytes = kRows * 128, kStageBytes = kABytes + kColumns * 128;
  static constexpr int kBuffersPerWarp = kSm90Tiles[Number].writes_any_result() ? 2 : 1;
  static constexpr int kBufferBytes =
      kIsFloat ? 0 : kConsumerWarps * kBuffersPerWarp * kWarpBufferBytes;
};

// Every thread keeps its own place in the pipeline, and carries it from tile to tile.
template <class Tile>
class Pipeline {
 public:
  // `sharers` counts the neighbours in a cluster that load for one another.
  GPUOPS_DEVICE Pipeline(const void* shared, const SharedLayout& layout, uint32_t sharers)
      : layout_(layout),
        base_(shared_address(shared)),
        sharers_(sharers),
        released_(sharers > 1
                      ? mapa(empty(0), (cluster_rank() & -sharers) + (told_rank() & (sharers - 1)))
                      : empty(0)),
        is_releasing_(sharers > 1 ? told_rank() < sharers : lane() == 0) {}

  // The whole block, and its sharers, must call this.
  GPUOPS_DEVICE void set_up(uint32_t producer_arrivals) const {
    if (threadIdx.x < layout_.stages) {
      mbarrier_init(full(threadIdx.x), producer_arrivals);
      mbarrier_init(empty(threadIdx.x),
                    sharers_ > 1 ? Tile::kReadingWarps / 4 * sharers_ : Tile::kReadingWarps);
      fence_mbarrier_init();
    }
    __syncthreads();
    if (sharers_ > 1) cluster_sync_relaxed();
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

  // Each consumer warp tells its own block. In a cluster, each warpgroup tells every block.
  GPUOPS_DEVICE void release(uint32_t stage) const {
    mbarrier_arrive_if(is_releasing_, released_ + stage * 16);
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
    phase_ ^= stage_ / layout_.stages % 2;
    stage_ %= layout_.stages;
  }

  // A block must not exit while its sharers may still signal it.
  GPUOPS_DEVICE void wait_for_sharers() {
    for (uint32_t s = 0; sharers_ > 1 && s < layout_.stages; ++s) wait_to_fill();
  }

 private:
  // The warps of a warpgroup share out the ranks.
  static GPUOPS_DEVICE uint32_t told_rank() { return lane() * 4 + threadIdx.x / kWarp % 4; }

  GPUOPS_DEVICE uint32_t full(uint32_t stage) const { return base_ + stage * 16; }
  GPUOPS_DEVICE uint32_t empty(uint32_t stage) const { return full(stage) + 8; }

  GPUOPS_DEVICE Stage advance() {
    const uint32_t a = base_ + SharedLayout::kStagesAt + stage_ * layout_.stage_bytes;
    const Stage current{stage_, a, a + layout_.a_bytes, full(stage_)};
    if (++stage_ == layout_.stages) stage_ = 0, phase_ ^= 1;
    return current;
  }

  const SharedLayout& layout_;
  const uint32_t base_, sharers_, released_;
  const bool is_releasing_;
  uint32_t stage_ = 0, phase_ = 0;
};

}  // namespace gpuops::kernels::sm90
