// How the Hopper kernel cuts a product. A pure function of the shapes: nothing is tuned at run
// time, so the same call always gives the same bits.
#pragma once

#include <optional>

#include "plan/gemm/sm90_tiles.h"
#include "plan/gemm/tensor_cores.h"

namespace gpuops {

// float32 is scaled by this before it is split. It maps float32's least subnormal to bfloat16's, so
// the parts of even the tiniest value are exact. In exchange, sums from 2^94 on overflow, and are
// repaired.
constexpr float kBf16x3Scale = 0x1p16f;

struct Sm90Plan : Tiling {
  int64_t tiles_m, tiles_n;  // along the tile's rows and columns, in whole clusters
  int swizzle;               // rows of clusters that one wave of blocks covers, to reuse L2
  int blocks;
  double time;  // in microseconds, without any preparing of operands

  int rows() const { return kSm90Tiles[tile].shape.rows; }
  int sharers() const { return cluster_rows * cluster_columns; }
  int cluster() const { return is_swapped ? sharers() * splits : sharers(); }
  // Splits that a second kernel sums.
  int stored_splits() const { return is_swapped ? 1 : splits; }
};

// The blocks that run at once, one to an SM, in clusters of that size.
int64_t blocks_in_wave(int cluster, const Chip& chip);

// With an activation, these are the plans that fuse it, and there may be none.
std::vector<Sm90Plan> sm90_candidates(const GemmLaunch& gemm, Activation activation,
                                      const Chip& chip);
std::optional<Sm90Plan> plan_sm90(const GemmLaunch& gemm, Activation activation, const Chip& chip);

// The tile alone. Only the device knows the groups' lengths.
int plan_sm90(const GroupedGemm& job, const Fusion& fusion, const Chip& chip);

// Whether a weight gradient uses each picked row so often that storing the rows pays.
bool gains_from_gathering_first(const GroupedGemm& job);

// Whether the usual group fits one low tile, so that each weight is read once.
bool streams_weights(const GroupedGemm& job);

}  // namespace gpuops
