// The constants of the timing models, in microseconds. tools/tune.py fits them to a chip.
#pragma once

#include <cstdint>

namespace gpuops {

struct Sm90Costs {
  // One step of K. A line is 128 bytes of an operand.
  double step_per_sum;
  double shortest_step;
  double step_per_line;         // into one SM
  double step_per_cached_line;  // out of L2, for all of them
  double straddling_line;       // a factor, for one that lies across two cache lines
  double shared_line;           // a factor, for one that a cluster loads together
  // The end of a tile.
  double per_tile;
  double per_stored_sum;
  double straddling_store;  // a factor
  // Memory.
  double per_memory_byte;
  double tall_tile_writes;  // a factor, for tiles of 128 rows
  double paired_streams;    // a factor, for two blocks to an SM
  // The launch.
  double launch;
  double launch_per_line;
  double cluster_launch;
  double crowded_launch;  // if the next kernel has no room to start early
  double narrow_tile_launch;
  double split_launch;
  double per_partial_byte;
};

struct SimtTileCosts {
  double launch, step_alone, step_among_many, tile_among_many;
};

struct SimtCosts {
  SimtTileCosts tiles[4];  // by kSimtTiles
  double split_launch, per_partial_byte;
};

// They bound its time from below, on products that are small enough for the SIMT kernel.
struct CublasCosts {
  double launch, per_k, per_float_product, per_float_value;
};

struct GemmTuning {
  int sm_count;
  Sm90Costs sm90;
  SimtCosts simt;
  CublasCosts cublas;
};

extern const GemmTuning kH100Tuning;

}  // namespace gpuops
