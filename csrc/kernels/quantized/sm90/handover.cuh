// How stream-K's sums travel: a warp writes its registers to L2 and raises its flag. The taker's
// producer loads them as further stages of tokens, each of which holds the sums of two warps.
#pragma once

#include "kernels/gemm/sm90/launch.h"
#include "kernels/gemm/sm90/main_loop.cuh"

namespace gpuops::kernels::sm90 {

template <class Tile>
struct Handover : HandoverSpace {
  static constexpr int kWarps = Tile::kConsumerWarps, kStages = kWarps / 2;
  static constexpr int kUnit = token_unit(Tile::kColumns);
  uint32_t stage_bytes;

  GPUOPS_DEVICE void give(const Accumulator<Tile::kColumns>& acc, int tokens) const {
    const uint32_t slot = blockIdx.x * kWarps + warp_number() - kProducerWarps;
    auto* const to = reinterpret_cast<float4*>(sums + slot * (stage_bytes / 2)) + lane();
    for_each_vector(tokens, [&](int i) {
      const float* const own = acc.at + 4 * i;
      to[i * kWarp] = {own[0], own[1], own[2], own[3]};
    });
    __syncwarp();
    if (lane() == 0) store_release(flags + slot, raised);
  }

  // For a producer warp.
  GPUOPS_DEVICE void load(Pipeline<Tile>& pipeline, int givers) const {
    const uint32_t first = blockIdx.x - givers;
    uint64_t* const own_flags = flags + first * kWarps;
#pragma unroll 1
    for (int i = lane(); i < givers * kWarps; i += kWarp)
      while (load_acquire(own_flags + i) != raised) continue;
    __syncwarp();
    if (elect_sync()) {
      fence_proxy_async_global();
#pragma unroll 1
      for (uint32_t i = first * kStages; i < blockIdx.x * kStages; ++i) {
        const auto stage = pipeline.wait_to_fill();
        mbarrier_expect_tx(stage.full, stage_bytes);
        bulk_load(stage.b, sums + i * stage_bytes, stage_bytes, stage.full);
      }
    }
    __syncwarp();
    // Only now, since the fence would wait for these stores.
#pragma unroll 1
    for (int i = lane(); i < givers * kWarps; i += kWarp) own_flags[i] = 0;
  }

  GPUOPS_DEVICE void take(Accumulator<Tile::kColumns>& acc, int tokens, Pipeline<Tile>& pipeline,
                          int givers) const {
    const int warp = warp_number() - kProducerWarps;
#pragma unroll 1
    for (int giver = 0; giver < givers; ++giver) {
      pipeline.pass_over(warp / 2);
      const auto stage = pipeline.wait_to_read();
      const auto* const from = static_cast<const float4*>(
          __cvta_shared_to_generic(stage.b + warp % 2 * (stage_bytes / 2)));
      for_each_vector(tokens, [&](int i) {
        const float4 part = from[i * kWarp + lane()];
        float* const own = acc.at + 4 * i;
        own[0] += part.x, own[1] += part.y, own[2] += part.z, own[3] += part.w;
      });
      __syncwarp();
      pipeline.release(stage.number);
      pipeline.pass_over(kStages - 1 - warp / 2);
    }
  }

 private:
  // A thread has four sums for every eight tokens.
  template <class Visit>
  static GPUOPS_DEVICE void for_each_vector(int tokens, Visit visit) {
#pragma unroll
    for (int i = 0; i < Tile::kColumns / 8; ++i) {
      if (8 * i % kUnit == 0 && 8 * i >= tokens) break;
      visit(i);
    }
  }
};

}  // namespace gpuops::kernels::sm90
