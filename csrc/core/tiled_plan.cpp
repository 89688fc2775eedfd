#include "core/tiled_plan.h"

namespace gpuops {
namespace {

// Microseconds for a step of K: for a block alone, and for each of many on a multiprocessor.
struct TileCost {
  int side, depth;
  double alone, among_many;
};

// Small tiles spread a small product over the chip. Large ones load less for each product.
constexpr TileCost kTileCosts[] = {
    {16, 128, 0.6, 0.35}, {32, 64, 0.65, 0.45}, {64, 16, 0.8, 0.5}, {128, 8, 1.0, 0.7}};
constexpr double kLaunch = 1.2;
// Writing a tile takes about as long as this many steps.
constexpr int kFinishingSteps = 1;

}  // namespace

TiledPlan plan_tiled(const GemmLaunch& gemm, const Chip& chip) {
  TiledPlan best{};
  for (const TileCost& tile : kTileCosts) {
    // The sums of the largest tile would not fit the registers in float64.
    if (tile.side == 128 && gemm.number == Number::kFloat64) continue;
    const double tiles =
        double(ceil_div(gemm.m, tile.side)) * ceil_div(gemm.n, tile.side) * gemm.batch();
    const double step = std::max(tile.alone, tile.among_many * tiles / chip.multiprocessors);
    const double time = kLaunch + (ceil_div(gemm.k, tile.depth) + kFinishingSteps) * step;
    if (best.side == 0 || time < best.microseconds) best = {tile.side, time};
  }
  return best;
}

}  // namespace gpuops
