#include "plan/gemm/simt.h"

namespace gpuops {
namespace {

// A second launch and its memory also cost the host, so a split must save this much more.
constexpr double kMinSaving = 1.5;

double count_tiles(const GemmLaunch& gemm, int tile) {
  const int side = kSimtTiles[tile].side;
  return double(ceil_div(gemm.m, side)) * ceil_div(gemm.n, side) * gemm.batch();
}

bool takes(int tile, const GemmLaunch& gemm) {
  // In a smaller tile, threads share out K.
  constexpr int kMinInOrderSide = 64;
  const int side = kSimtTiles[tile].side;
  return side <= largest_tile_side(bytes_of(gemm.dtypes[kA])) &&
         (side >= kMinInOrderSide || !gemm.is_invariant);
}

SimtPlan make_simt_plan(const GemmLaunch& gemm, int tile, int64_t wanted, const Chip& chip) {
  const SimtCosts& all = chip.tuning->simt;
  const SimtTileCosts& costs = all.tiles[tile];
  const int64_t all_steps = std::max<int64_t>(ceil_div(gemm.k, kSimtTiles[tile].step_k), 1);
  const int64_t steps = ceil_div(all_steps, max_splits(gemm, wanted));
  const auto splits = static_cast<int>(ceil_div(all_steps, steps));
  const double waves = count_tiles(gemm, tile) * splits / chip.sm_count;
  double time =
      costs.launch + std::max(steps * costs.step_alone,
                              waves * (steps * costs.step_among_many + costs.tile_among_many));
  if (splits > 1) time += all.split_launch + all.per_partial_byte * partial_bytes(gemm, splits);
  return {tile, splits, steps * kSimtTiles[tile].step_k, time};
}

}  // namespace

SmallVector<SimtPlan, 12> simt_candidates(const GemmLaunch& gemm, const Chip& chip) {
  SmallVector<SimtPlan, 12> plans;
  for (int tile = 0; tile < int(std::size(kSimtTiles)); ++tile) {
    if (!takes(tile, gemm)) continue;
    for (int per_sm = 0; per_sm <= 2; ++per_sm) {
      const auto wanted = static_cast<int64_t>(per_sm * chip.sm_count / count_tiles(gemm, tile));
      if (per_sm == 0 || wanted > 1) plans.push_back(make_simt_plan(gemm, tile, wanted, chip));
    }
  }
  return plans;
}

SimtPlan plan_simt(const GemmLaunch& gemm, const Chip& chip) {
  const Tiling& forced = chip.forced.tiling;
  if (chip.forced.kernel == GemmKernel::kSimt && size_t(forced.tile) < std::size(kSimtTiles) &&
      takes(forced.tile, gemm)) {
    return make_simt_plan(gemm, forced.tile, forced.splits, chip);
  }
  const auto cost = [](const SimtPlan& p) { return p.time + (p.splits > 1) * kMinSaving; };
  const auto plans = simt_candidates(gemm, chip);
  return *std::min_element(plans.begin(), plans.end(),
                           [&](auto& a, auto& b) { return cost(a) < cost(b); });
}

}  // namespace gpuops
