#include "plan/gemm/simt.h"

namespace gpuops {
namespace {

// Microseconds, fitted to 1,200 random shapes. A step covers `k` of K.
struct TileCost {
  int side, k;
  double launch, step_alone, step_among_many, tile_among_many;
};

// Small tiles spread a small product over the chip. Large ones load less for each product.
constexpr TileCost kTileCosts[] = {{16, 128, 1.22, 0.65, 0.61, 0.49},
                                   {32, 64, 1.5, 0.82, 0.84, 0.6},
                                   {64, 16, 2.32, 0.7, 0.71, 0.92},
                                   {128, 8, 5.05, 0.96, 0.95, 4.3}};

constexpr double kSplitLaunch = 1.45, kPerPartialByte = 5e-7;
// A second launch and its memory also cost the host, so a split must save this much more.
constexpr double kLeastSaving = 1.5;

SimtPlan plan_with(const GemmLaunch& gemm, const TileCost& tile, double blocks, const Chip& chip) {
  const double tiles =
      double(ceil_div(gemm.m, tile.side)) * ceil_div(gemm.n, tile.side) * gemm.batch();
  const int64_t all_steps = std::max<int64_t>(ceil_div(gemm.k, tile.k), 1);
  const int64_t steps =
      ceil_div(all_steps, most_splits(gemm, static_cast<int64_t>(blocks / tiles)));
  const auto splits = static_cast<int>(ceil_div(all_steps, steps));
  const double waves = tiles * splits / chip.sm_count;
  const double time =
      tile.launch + std::max(steps * tile.step_alone,
                             waves * (steps * tile.step_among_many + tile.tile_among_many));
  return {tile.side, splits, steps * tile.k,
          splits > 1 ? time + kSplitLaunch + kPerPartialByte * partial_bytes(gemm, splits) : time};
}

}  // namespace

SimtPlan plan_simt(const GemmLaunch& gemm, const Chip& chip) {
  const auto cost = [](const SimtPlan& plan) {
    return plan.time + (plan.splits > 1) * kLeastSaving;
  };
  SimtPlan best{};
  for (const TileCost& tile : kTileCosts) {
    if (tile.side > largest_tile_side(bytes_of(gemm.dtype))) continue;
    for (int per_sm = 0; per_sm <= 2; ++per_sm) {
      const SimtPlan plan = plan_with(gemm, tile, per_sm * chip.sm_count, chip);
      if (best.side == 0 || cost(plan) < cost(best)) best = plan;
    }
  }
  return best;
}

}  // namespace gpuops
