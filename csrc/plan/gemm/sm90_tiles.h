// The tiles of the Hopper kernels. A kernel is built for each tile that lists its use, and the
// planner offers those, so a new tile is a new line here.
#pragma once

#include "plan/gemm/gemm_launch.h"

namespace gpuops {

enum TileUse : uint32_t {
  // Dense products of half types. These two take any width up to the tile's.
  kPlainUse = 1 << 0,
  kSwappedUse = 1 << 1,
  // The rest take the whole tile.
  kFusedUse = 1 << 2,
  kFloat32Use = 1 << 3,  // dense or grouped
  kGroupedUse = 1 << 4,
  kGroupedFusedUse = 1 << 5,
  kGradientUse = 1 << 6,  // grouped, with an activation's backward
  // Dense or grouped, and swapped, on a quantised weight. It takes a few widths.
  kPackedUse = 1 << 7,
};

struct Sm90Tile {
  const char* name;
  TileShape shape;
  uint32_t uses;

  // Two blocks of small tiles can share an SM, and one multiplies while the other finishes a tile.
  constexpr int blocks_at_once() const { return shape.rows * shape.columns <= 64 * 128 ? 2 : 1; }
  // Three consumers leave shared memory for only one store buffer a warp, so TMA must write c.
  constexpr bool writes_any_result() const { return shape.rows <= 128; }
  // Swapped, it takes activations and splits only if a thread has registers beside its sums.
  constexpr bool stages_sums() const { return shape.rows <= 192; }
};

constexpr uint32_t kForwardUses =
    kPlainUse | kSwappedUse | kFusedUse | kGroupedUse | kGroupedFusedUse;

constexpr Sm90Tile kSm90Tiles[] = {
    {"sm90_128x256", {128, 256}, kForwardUses | kGradientUse | kPackedUse},
    {"sm90_192x192", {192, 192}, kPlainUse | kSwappedUse | kPackedUse},
    // Two blocks to an SM leave too few registers for the backward epilogue.
    {"sm90_64x128", {64, 128}, kForwardUses},
    // float32 keeps two sets of sums, which leaves registers for no wider a tile.
    {"sm90_128x128", {128, 128}, kFloat32Use | kGroupedUse},
    {"sm90_128x192_ping_pong", {128, 192, true}, kFusedUse},
    {"sm90_128x128_ping_pong", {128, 128, true}, kFusedUse | kGroupedFusedUse | kGradientUse},
    {"sm90_256x192", {256, 192}, kSwappedUse},
    {"sm90_128x64", {128, 64}, kPackedUse}};
constexpr int kSm90TileCount = std::size(kSm90Tiles);
constexpr int kWideTile = 0, kSquareTile = 1, kNarrowTile = kSm90TileCount - 1;

// One stage of the pipeline covers this much of K: 128 bytes, the span of the swizzle.
constexpr int kBlockK = 64;

// What a tile's width is a multiple of. Tokens move in the instruction's steps of 8, and columns of
// c in the boxes that TMA writes.
constexpr int width_unit(bool is_swapped) { return is_swapped ? 8 : 64; }

}  // namespace gpuops
