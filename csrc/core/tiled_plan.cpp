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
    {16, 128, 1.15, 0.9}, {32, 64, 1.2, 1.2}, {64, 16, 1.0, 1.0}, {128, 8, 1.4, 1.4}};
// Writing a tile takes about as long as this many steps.
constexpr int kFinishingSteps = 1;

}  // namespace

int choose_tile_side(const GemmLaunch& gemm, const Chip& chip) {
  int best = 0;
  double best_time = 0;
  for (const TileCost& tile : kTileCosts) {
    // The sums of the largest tile would not fit the registers in float64.
    if (tile.side == 128 && gemm.number == Number::kFloat64) continue;
    const double tiles =
        double(ceil_div(gemm.m, tile.side)) * ceil_div(gemm.n, tile.side) * gemm.batch();
    const double step = std::max(tile.alone, tile.among_many * tiles / chip.multiprocessors);
    const double time = (ceil_div(gemm.k, tile.depth) + kFinishingSteps) * step;
    if (best == 0 || time < best_time) best = tile.side, best_time = time;
  }
  return best;
}

}  // namespace gpuops
