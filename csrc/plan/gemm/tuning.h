// The constants of the timing models, in microseconds. tools/tune.py fits them to a chip.
#pragma once

#include <cstdint>

namespace gpuops {

struct Sm90Costs {
  // The limits on one step of K. A line is 128 bytes of an operand.
  double step_per_sum;
  double shortest_step;
  double step_per_shared_line;   // through an SM's shared memory
  double step_per_cached_line;   // out of L2, for all SMs
  double step_per_reader;        // of one line in L2, which serves them in turn
  double load_latency;           // which the stages share
  double power_per_cached_line;  // adds to a step, since it lowers the clock
  double power_of_idle_sm;       // the share of its time that the others gain
  double straddling_line;        // a factor, for one that lies across two cache lines
  double multicast_line;         // a factor, for one that another block loads
  // The end of a tile.
  double per_tile;
  double per_stored_sum;
  double per_swapped_sum;
  double per_staged_sum;  // swapped, with a gate or splits
  double per_fused_sum;
  double per_ungated_sum;  // what an activation adds
  double paired_store;     // the share that a second block on the SM does not hide
  double ping_pong_store;  // likewise, for the other warpgroup
  // Memory.
  double per_memory_byte;
  double result_byte;  // a factor
  double reread_byte;  // what b adds, for each doubling of the blocks that read it
  // The launch.
  double launch;
  double launch_per_line;
  double cluster_launch;
  double crowded_launch;  // if the next kernel has no room to start early
  double launch_on_all_sms;
  double cluster_sum;
  double per_split_in_cluster;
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
