// Which Hopper kernel multiplies, and how. A pure function of the shapes: nothing is tuned at run
// time, so the same call always gives the same bits.
#pragma once

#include "plan/gemm/tensor_cores.h"

namespace gpuops {

// One stage of the pipeline covers this much of K: 128 bytes, the span of the swizzle.
constexpr int kBlockK = 64;

// float32 is scaled by this before it is split. It maps float32's least subnormal to bfloat16's, so
// the parts of even the tiniest value are exact. In exchange, sums from 2^94 on overflow, and are
// repaired.
constexpr float kBf16x3Scale = 0x1p16f;

constexpr TileShape kTileShapes[] = {{128, 256}, {128, 192},       {128, 128},
                                     {128, 64},  {64, 128},        {64, 64},
                                     {64, 32},   {128, 192, true}, {128, 128, true}};
// Plain products are built in the shapes before this one.
constexpr int kTileShapeCount = 7;

// Two blocks of low tiles can share an SM, and one then multiplies while the other
// finishes a tile.
constexpr int blocks_at_once(TileShape tile) { return tile.rows == 64 ? 2 : 1; }

// float32 keeps two sets of sums, which leaves registers for no wider a tile than this one.
constexpr int kFloatTileShape = 2;
// Grouped products are built in three of the shapes: wide, square and low.
constexpr int kGroupedShapes[] = {0, 2, 4};

// Products with a Fusion are built in these.
constexpr int kWideShape = 0, kLowShape = 4, kWidePingPongShape = 7, kSquarePingPongShape = 8;

inline const char* shape_name(int shape) {
  constexpr const char* kNames[] = {
      "sm90_128x256",          "sm90_128x192", "sm90_128x128", "sm90_128x64",
      "sm90_64x128",           "sm90_64x64",   "sm90_64x32",   "sm90_128x192_ping_pong",
      "sm90_128x128_ping_pong"};
  return kNames[shape];
}

struct Sm90Plan {
  int shape;    // in kTileShapes
  int cluster;  // blocks, stacked along M, that share their loads of b
  int splits;   // parts of K, summed afterwards in a fixed order
  int swizzle;  // tile rows that one wave of blocks covers, to reuse L2
  int blocks;
};

// Over the batch. A cluster's tiles lie along M, and all of them run.
int64_t count_tiles(const GemmLaunch& gemm, TileShape tile, int cluster = 1);

// With that shape and cluster, and up to that many splits.
Sm90Plan make_sm90_plan(const GemmLaunch& gemm, int shape, int cluster, int64_t splits,
                        const Chip& chip);

bool shape_takes(int shape, const GemmLaunch& gemm, bool b_is_k_major);

std::vector<Sm90Plan> sm90_candidates(const GemmLaunch& gemm, bool b_is_k_major, const Chip& chip);

// `b_is_k_major` is about b as the kernel will read it, which may be a copy.
Sm90Plan plan_sm90(const GemmLaunch& gemm, bool b_is_k_major, const Chip& chip);

constexpr int kMaxGemvRows = 8;

// A product with few columns is a product with few rows, seen from the other side.
inline GemmLaunch for_gemv(const GemmLaunch& gemm) {
  return gemm.n < gemm.m ? gemm.transposed() : gemm;
}

// Whether to run the GEMV kernel: a few rows, with both operands K-major and aligned.
bool suits_gemv(const GemmLaunch& gemm);

// Whether a weight gradient uses each picked row so often that storing the rows pays.
bool gains_from_gathering_first(const GroupedGemm& job);

// Whether the usual group fits one low tile, so that each weight is read once.
bool streams_weights(const GroupedGemm& job);

// One of kGroupedShapes.
int choose_grouped_shape(const GroupedGemm& job, const Chip& chip);

bool has_fused_shape(int shape, const Fusion& fusion, bool is_grouped);
Sm90Plan plan_fused(const GemmLaunch& gemm, const Fusion& fusion, const Chip& chip);
int choose_fused_shape(const GroupedGemm& job, const Fusion& fusion, const Chip& chip);

}  // namespace gpuops
