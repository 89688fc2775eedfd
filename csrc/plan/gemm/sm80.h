// The tiles of the mma.sync kernel, which serves every card from 8.0 on. They are the same on each,
// so what ran on one card is what the others run.
#pragma once

#include "plan/gemm/tensor_cores.h"

namespace gpuops {

// One stage of the pipeline covers this much of K. Twice as much would leave two stages.
constexpr int kSm80StepK = 32;
// What sm_86, sm_89 and sm_120 give a block. An SM there has 1 KiB more, and keeps 1 KiB for each.
constexpr int kSm80SharedBytes = 99 << 10;

// A warp takes `warp_rows` rows and 64 columns.
struct Sm80Tile {
  TileShape shape;
  int warp_rows, stages;
  int blocks_at_once;  // that an SM's registers must hold

  constexpr int threads() const { return shape.rows / warp_rows * shape.columns / 64 * 32; }
  constexpr int shared_bytes() const {
    return stages * (shape.rows + shape.columns) * kSm80StepK * 2;
  }
};

enum Sm80TileName { kSm80Wide, kSm80Square, kSm80Low };
constexpr Sm80Tile kSm80Tiles[] = {
    {{128, 256}, 64, 4, 1}, {{128, 128}, 64, 3, 2}, {{64, 128}, 32, 4, 3}};

inline const char* sm80_tile_name(int tile) {
  constexpr const char* kNames[] = {"sm80_128x256", "sm80_128x128", "sm80_64x128"};
  return kNames[tile];
}

// What the kernel asks beyond suits_tensor_cores().
bool suits_sm80(const GemmLaunch& gemm);

struct Sm80Plan {
  int tile, splits;
  int64_t k_per_split;
};

// With that tile, and up to that many splits.
Sm80Plan make_sm80_plan(const GemmLaunch& gemm, int tile, int64_t splits);

Sm80Plan plan_sm80(const GemmLaunch& gemm, const Chip& chip);

int choose_sm80_tile(const GroupedGemm& job, const Chip& chip);

// Three blocks to an SM leave too few registers for the backward epilogue.
constexpr bool has_backward_epilogue(int tile) { return tile != kSm80Low; }

}  // namespace gpuops
