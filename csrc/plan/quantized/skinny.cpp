#include "plan/quantized/skinny.h"

#include <cmath>

namespace gpuops {
namespace {

// A lane loads one vector of a column in a step, and four lanes share the column.
int64_t steps_of(const PackedMatrices& weights) {
  return ceil_div(weights.columns, (weights.format == Format::kFp8 ? 1 : 2) * 4 * kWidestWord);
}

// Groups are uneven, so they get room for more than their mean.
int row_tiles_for(int64_t rows, int64_t groups) {
  const int64_t most = groups == 1 ? rows : ceil_div(3 * rows, 2 * groups);
  return most <= kSkinnyTileRows ? 1 : most <= 2 * kSkinnyTileRows ? 2 : kMaxRowTiles;
}

// In microseconds on an H100, without what every plan takes alike. `blocks` are the busiest SM's.
double time_of(const SkinnyShape& shape, int warps, int64_t blocks, double rows, int64_t steps) {
  constexpr double kPerTile = 0.013, kPerRow = 0.0015, kPerSummedTile = 0.019;
  constexpr double kLatency = 0.41, kWarpsToHideStalls = 4.8;
  const int64_t at_once = shape.warps / warps, rounds = ceil_div(steps, warps);
  const double issuing = blocks * warps *
                         (rounds * (kPerTile * shape.tiles + kPerRow * rows) +
                          kPerSummedTile * shape.tiles * shape.row_tiles);
  return issuing * (1 + kWarpsToHideStalls / (smaller(blocks, at_once) * warps)) +
         ceil_div(blocks, at_once) * rounds * kLatency;
}

}  // namespace

SkinnyPlan plan_skinny(int64_t rows, int64_t groups, const PackedMatrices& weights,
                       const Chip& chip) {
  const int row_tiles = row_tiles_for(rows, groups), most_rows = row_tiles * kSkinnyTileRows;
  const int64_t parts = larger(ceil_div(rows, most_rows), smaller(rows, groups));
  // A step of fp8 covers half as much of each row.
  const double loaded_rows = double(rows) / parts / (weights.format == Format::kFp8 ? 2 : 1);
  const int forced = chip.forced.kernel == GemmKernel::kGemv ? chip.forced.tiling.columns : 0;
  SkinnyPlan best{};
  double least = HUGE_VAL;
  for (int number = 0; number < kSkinnyShapeCount; ++number) {
    const SkinnyShape& shape = kSkinnyShapes[number];
    if (shape.row_tiles != row_tiles) continue;
    const int columns = 16 * shape.tiles;
    const int64_t blocks = ceil_div(parts * ceil_div(weights.rows, columns), chip.sm_count);
    for (int at_once = 1; at_once * shape.fewest_warps <= shape.warps; ++at_once) {
      const int warps = shape.warps / at_once;
      if (shape.warps % at_once ||
          warps * skinny_sum_bytes(row_tiles, columns) > chip.dynamic_shared_bytes)
        continue;
      const double time =
          columns == forced ? 0 : time_of(shape, warps, blocks, loaded_rows, steps_of(weights));
      if (time < least) best = {number, warps}, least = time;
    }
  }
  return best;
}

int decoding_warps(int64_t blocks, const PackedMatrices& weights, const Chip& chip) {
  // Fewer warps each do more for what their start and their end cost, but must fill the chip once.
  const int64_t steps = steps_of(weights);
  const int usual = steps >= 64 ? 8 : steps > 8 ? 4 : 2;
  for (const int warps : {12, 8, 6, 4}) {
    const int64_t room = chip.sm_count * (kSkinnyShapes[kDecodingShape].warps / warps);
    if (warps > usual && warps <= steps && blocks <= room) return warps;
  }
  return usual;
}

}  // namespace gpuops
