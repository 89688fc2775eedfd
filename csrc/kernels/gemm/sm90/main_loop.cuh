// A consumer warpgroup's sums over K, for its 64 rows of a tile.
#pragma once

#include "kernels/gemm/sm90/pipeline.cuh"

namespace gpuops::kernels::hopper {

// NeedsFence: threads, not the copy engine, wrote some of the stage.
template <class Tile, bool AIsDeep, bool BIsDeep, bool NeedsFence>
struct MainLoop {
  using Stage = typename Ring<Tile>::Stage;
  using TileSums = Sums<Tile::kColumns>;

  Ring<Tile>& ring;
  uint32_t slab;  // the warpgroup's number among the consumers

  GPUOPS_DEVICE Stage next_stage() const {
    const Stage stage = ring.wait_to_read();
    if constexpr (NeedsFence) fence_async_proxy();
    return stage;
  }

  GPUOPS_DEVICE void start_quarter(TileSums& sums, const Stage& a, const Stage& b, int quarter,
                                   bool adds) const {
    start_product<typename Tile::Half, AIsDeep, BIsDeep>(
        sums, describe<AIsDeep>(a.a + slab * kSlabBytes, quarter), describe<BIsDeep>(b.b, quarter),
        adds);
  }

  GPUOPS_DEVICE void start(TileSums& sums, const Stage& a, const Stage& b, bool adds) const {
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter)
      start_quarter(sums, a, b, quarter, adds || quarter > 0);
  }

  // One stage's products stay in flight while the next stage's are issued.
  GPUOPS_DEVICE void sum_halves(TileSums& sums, int steps) const {
    uint32_t before = 0;
    int step = 0;
    // The first product ignores them, but CUDA 12 serialises wgmma if they start undefined.
#pragma unroll
    for (float& sum : sums.at) sum = 0;
    sums.pin();
    // A loop that might not run would make the compiler copy the sums, and so wait for each
    // product.
#pragma unroll 1
    do {
      const Stage stage = next_stage();
      begin_products();
      start(sums, stage, stage, step > 0);
      commit_products();
      wait_for_products<1>();
      if (step > 0) ring.release(before);
      before = stage.number;
    } while (++step < steps);
    wait_for_products<0>();
    sums.pin();
    ring.release(before);
  }

  // Six of the nine products of planes; the other three are under 2^-24 of the whole. Tensor cores
  // round their running sum towards zero, so they sum only one step at a time, and keep the small
  // products apart from the large one. Ordinary additions join those sums.
  template <int QuartersAtOnce>
  GPUOPS_DEVICE void sum_planes(TileSums& sums, int steps) const {
    TileSums step_sums;
#pragma unroll
    for (int i = 0; i < TileSums::kCount; ++i) sums.at[i] = step_sums.at[i] = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const Stage low = next_stage(), middle = next_stage(), high = next_stage();
      step_sums.pin();
      begin_products();
      start(step_sums, low, high, false);
      start(step_sums, high, low, true);
      commit_products();
      start(step_sums, middle, middle, true);
      start(step_sums, middle, high, true);
      start(step_sums, high, middle, true);
      commit_products();
      wait_for_products<1>();
      ring.release(low.number);
      add_finished(sums, step_sums);
      ring.release(middle.number);
#pragma unroll
      for (int first = 0; first < 4; first += QuartersAtOnce) {
        step_sums.pin();
        begin_products();
#pragma unroll
        for (int q = 0; q < QuartersAtOnce; ++q)
          start_quarter(step_sums, high, high, first + q, q > 0);
        commit_products();
        add_finished(sums, step_sums);
      }
      ring.release(high.number);
    }
  }

  static GPUOPS_DEVICE void add_finished(TileSums& sums, TileSums& more) {
    wait_for_products<0>();
    more.pin();
#pragma unroll
    for (int i = 0; i < TileSums::kCount; ++i) sums.at[i] += more.at[i];
    sums.pin();
  }

  // `steps` is at least 1.
  GPUOPS_DEVICE void sum(TileSums& sums, int steps) const {
    if constexpr (Tile::kIsFloat) {
      // Plain float32 sums of a shorter K are so exact that a whole step is too much to round.
      constexpr int kFewestCoarseSteps = 12;
      steps < kFewestCoarseSteps ? sum_planes<1>(sums, steps) : sum_planes<4>(sums, steps);
    } else {
      sum_halves(sums, steps);
    }
  }
};

}  // namespace gpuops::kernels::hopper
