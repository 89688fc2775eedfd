// A consumer warpgroup's sums over K, for its rows of a tile.
#pragma once

#include "kernels/gemm/sm90/pipeline.cuh"

namespace gpuops::kernels::sm90 {

template <class Tile>
using Accumulators = Accumulator<Tile::kColumns>[Tile::kRowBlocks];

// The consumer warpgroup that multiplies a tile.
struct Consumer {
  uint32_t warpgroup;  // its number among the consumers
  bool hands_over;     // ping-pong: the other one has a tile after this

  // Its first row in the tile.
  template <class Tile>
  GPUOPS_DEVICE int first_row() const {
    return Tile::kIsPingPong ? 0 : 64 * Tile::kRowBlocks * warpgroup;
  }
};

// Calls visit() with `columns`, a multiple of Unit from Least to Most, as a constant. The width is
// an immediate of the instruction, and a loop for each lets all widths share the rest of a kernel.
template <int Unit, int Most, int Least = Unit, class Visit>
GPUOPS_DEVICE void with_width(int columns, Visit visit) {
  constexpr int kMiddle = (Least + Most) / 2 / Unit * Unit;
  if constexpr (Least == Most) {
    visit(std::integral_constant<int, Least>{});
  } else if (columns <= kMiddle) {
    with_width<Unit, kMiddle, Least>(columns, visit);
  } else {
    with_width<Unit, Most, kMiddle + Unit>(columns, visit);
  }
}

// NeedsFence: threads, not TMA, wrote some of the stage.
template <class Tile, bool AIsKMajor, bool BIsKMajor, bool NeedsFence>
struct MainLoop {
  using Stage = typename Pipeline<Tile>::Stage;
  using TileAccumulator = Accumulator<Tile::kColumns>;

  Pipeline<Tile>& pipeline;
  Consumer consumer;

  GPUOPS_DEVICE Stage next_stage() const {
    const Stage stage = pipeline.wait_to_read();
    if constexpr (NeedsFence) fence_proxy_async();
    return stage;
  }

  // Starts Quarters quarters of one step, from `first` on.
  template <bool Adds, int Quarters = 4, int Columns = Tile::kColumns>
  GPUOPS_DEVICE void start(TileAccumulator& acc, const Stage& a, const Stage& b, int block = 0,
                           int first = 0) const {
    const uint32_t rows = a.a + (consumer.first_row<Tile>() / 64 + block) * kAtomBytes;
    wgmma<typename Tile::Half, Columns, AIsKMajor, BIsKMajor, Adds>(
        acc.at, smem_descriptor<AIsKMajor>(rows, first), smem_descriptor<BIsKMajor>(b.b, first));
    if constexpr (Quarters > 1) start<true, Quarters - 1, Columns>(acc, a, b, block, first + 1);
  }

  // One stage's products stay in flight while the next stage's are issued.
  template <int Columns>
  GPUOPS_DEVICE void multiply_halves(Accumulators<Tile>& blocks, int steps) const {
    uint32_t before = 0;
    int step = 0;
#pragma unroll
    for (TileAccumulator& acc : blocks) {
#pragma unroll
      for (int i = 0; i < Columns / 2; ++i) acc.at[i] = 0;
      acc.template pin<Columns>();
    }
    // A loop that might not run would make the compiler copy the sums, and so wait for each
    // product.
#pragma unroll 1
    do {
      const Stage stage = next_stage();
      wgmma_fence();
#pragma unroll
      for (int block = 0; block < Tile::kRowBlocks; ++block)
        start<true, 4, Columns>(blocks[block], stage, stage, block);
      wgmma_commit();
      wgmma_wait<1>();
      if (step > 0) pipeline.release(before);
      before = stage.number;
    } while (++step < steps);
    if (Tile::kIsPingPong && consumer.hands_over)
      bar_arrive(2 - consumer.warpgroup, 2 * kWarpGroup);
    wgmma_wait<0>();
#pragma unroll
    for (TileAccumulator& acc : blocks) acc.template pin<Columns>();
    pipeline.release(before);
  }

  // Six of the nine products of parts; the other three are under 2^-24 of the whole. Tensor cores
  // round their running sum towards zero, so they sum only one step at a time, and keep the small
  // products apart from the large one. Ordinary additions join those sums.
  template <int QuartersAtOnce>
  GPUOPS_DEVICE void multiply_bf16x3(TileAccumulator& acc, int steps) const {
    TileAccumulator step_acc;
#pragma unroll
    for (int i = 0; i < TileAccumulator::kCount; ++i) acc.at[i] = step_acc.at[i] = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const Stage low = next_stage(), middle = next_stage(), high = next_stage();
      step_acc.pin();
      wgmma_fence();
      start<false>(step_acc, low, high);
      start<true>(step_acc, high, low);
      wgmma_commit();
      start<true>(step_acc, middle, middle);
      start<true>(step_acc, middle, high);
      start<true>(step_acc, high, middle);
      wgmma_commit();
      wgmma_wait<1>();
      pipeline.release(low.number);
      add_finished(acc, step_acc);
      pipeline.release(middle.number);
#pragma unroll
      for (int first = 0; first < 4; first += QuartersAtOnce) {
        step_acc.pin();
        wgmma_fence();
        start<false, QuartersAtOnce>(step_acc, high, high, 0, first);
        wgmma_commit();
        add_finished(acc, step_acc);
      }
      pipeline.release(high.number);
    }
  }

  static GPUOPS_DEVICE void add_finished(TileAccumulator& acc, TileAccumulator& more) {
    wgmma_wait<0>();
    more.pin();
#pragma unroll
    for (int i = 0; i < TileAccumulator::kCount; ++i) acc.at[i] += more.at[i];
    acc.pin();
  }

  // `steps` is at least 1.
  GPUOPS_DEVICE void multiply(Accumulators<Tile>& acc, int steps) const {
    if constexpr (Tile::kIsFloat) {
      // Plain float32 sums of a shorter K are so exact that a whole step is too much to round.
      constexpr int kMinCoarseSteps = 12;
      steps < kMinCoarseSteps ? multiply_bf16x3<1>(acc[0], steps)
                              : multiply_bf16x3<4>(acc[0], steps);
    } else {
      multiply_halves<Tile::kColumns>(acc, steps);
    }
  }
};

}  // namespace gpuops::kernels::sm90
