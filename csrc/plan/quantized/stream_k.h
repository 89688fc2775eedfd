// Stream-K: blocks share out the turns of the last tiles evenly, so that no SM idles in a last
// wave. The block that reaches a tile's end takes the sums of those that began it, in their order.
//
// A block gives before it takes, and takes only from blocks before it, which the chip starts first.
// So none waits for a block that has no room to run.
#pragma once

#include "base/integer.h"

namespace gpuops {

// What one block does of one tile.
struct TilePiece {
  uint32_t tile, first_turn, turns;
  int32_t givers;  // the blocks that it takes sums from, or kGives
};

constexpr int32_t kGives = -1;

// A block's rounds are whole tiles, and then its pieces, from the last.
struct StreamK {
  uint32_t whole_rounds;
  FastDivider blocks, turns, shared_turns;

  // One full wave is shared with the last, so that a few tiles are not cut into many pieces.
  static StreamK of(int64_t tiles, int64_t turns, int64_t blocks) {
    const int64_t rounds = larger(tiles / blocks - 1, 0);
    return {uint32_t(rounds), FastDivider::of(blocks), FastDivider::of(turns),
            FastDivider::of((tiles - rounds * blocks) * turns)};
  }

  static bool fits_32_bits(int64_t turns, int64_t blocks) {
    return 2 * blocks * blocks * turns < kInt32Bound;
  }

  GPUOPS_HOST_DEVICE uint32_t rounds(uint32_t block) const {
    return whole_rounds + turns.divide(start(block + 1) - 1) - turns.divide(start(block)) + 1;
  }

  GPUOPS_HOST_DEVICE TilePiece piece(uint32_t block, uint32_t round) const {
    if (round < whole_rounds) return {round * blocks.divisor + block, 0, turns.divisor, 0};
    const uint32_t tile = turns.divide(start(block + 1) - 1) - (round - whole_rounds);
    const uint32_t tile_start = tile * turns.divisor, tile_end = tile_start + turns.divisor;
    const uint32_t first = larger(start(block), tile_start),
                   end = smaller(start(block + 1), tile_end);
    const uint32_t first_block = shared_turns.divide((tile_start + 1) * blocks.divisor - 1);
    return {whole_rounds * blocks.divisor + tile, first - tile_start, end - first,
            end < tile_end ? kGives : int32_t(block - first_block)};
  }

 private:
  // The first of a block's shared turns.
  GPUOPS_HOST_DEVICE uint32_t start(uint32_t block) const {
    return blocks.divide(block * shared_turns.divisor);
  }
};

}  // namespace gpuops
