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
  constexpr double kPerRereadByte = 1e-7;
  const int row_tiles = row_tiles_for(rows, groups);
  const int values_per_byte = weights.format == Format::kFp8 ? 1 : 2;
  const bool is_forced = chip.forced.kernel == GemmKernel::kGemv;
  // A small weight has too few strips for the chip, so its rows may do better in more parts.
  const int fewest_row_tiles = groups == 1 && !is_forced ? 1 : row_tiles;
  SkinnyPlan best{0, 0, HUGE_VAL};
  for (int number = 0; number < kSkinnyShapeCount; ++number) {
    const SkinnyShape& shape = kSkinnyShapes[number];
    if (shape.row_tiles < fewest_row_tiles || shape.row_tiles > row_tiles) continue;
    const int64_t parts =
        larger(ceil_div(rows, shape.row_tiles * kSkinnyTileRows), smaller(rows, groups));
    // A step of fp8 covers half as much of each row.
    const double loaded_rows = double(rows) / parts * values_per_byte / 2;
    const double rereading =
        kPerRereadByte * (parts - 1) * weights.rows * weights.columns / values_per_byte;
    const int columns = 16 * shape.tiles;
    const int64_t blocks = ceil_div(parts * ceil_div(weights.rows, columns), chip.sm_count);
    for (int at_once = 1; at_once * shape.fewest_warps <= shape.warps; ++at_once) {
      const int warps = shape.warps / at_once;
      if (shape.warps % at_once ||
          warps * skinny_sum_bytes(shape.row_tiles, columns) > chip.dynamic_shared_bytes)
        continue;
      const double time =
          is_forced && columns == chip.forced.tiling.columns
              ? 0
              : time_of(shape, warps, blocks, loaded_rows, steps_of(weights)) + rereading;
      if (time < best.time) best = {number, warps, time};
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
