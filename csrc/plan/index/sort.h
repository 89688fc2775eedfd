// A stable sort of positions by their indices, and how a GPU does it.
#pragma once

#include "plan/index/indices.h"

namespace gpuops {

// Positions whose index names no group come last, under the key `indices.bound`.
struct SortJob {
  Indices indices;
  int64_t count, stride;  // the stride is in bytes
  char *order, *offsets;
  bool writes_int64;
  // For routing, unless null: each entry of `order` over `per_token`, and each position's place in
  // `order`, or -1 if it has no group.
  int32_t *tokens = nullptr, *inverse_order = nullptr;
  int64_t per_token = 1;
  // Unless null, `order` gets these in place of the positions.
  const int32_t* labels = nullptr;
  // For a GPU: unless null, this takes the place of `offsets`, whose size is that of the groups.
  int32_t* sorted_keys = nullptr;
};

// A least-significant-digit radix sort. In each pass, a block takes a span of positions, a tile at
// a time. One kernel counts each span's digits, and another moves its positions to their places.

constexpr int kSortThreads = 512, kSortedPerThread = 8, kSortTile = kSortThreads * kSortedPerThread;
constexpr int kMaxDigitBits = 9;

struct SortPlan {
  int passes, digit_bits;
  uint32_t digits, blocks, span;
  // With many counts, a kernel between the two takes their prefix sums. With few, each block does.
  bool scans;
  // The counts come first, and then two arrays of (key, position) pairs.
  int64_t pairs_at[2], workspace_bytes;
};

inline SortPlan plan_sort(const SortJob& job, int sm_count) {
  // Enough blocks to spread evenly, and few enough that one block scans a digit's counts at once.
  constexpr int64_t kBlocksPerSm = 8, kMaxUnscannedBlocks = 64;
  const int key_bits = larger(ceil_log2(job.indices.bound + 1), 1);
  SortPlan plan{ceil_div(key_bits, kMaxDigitBits)};
  plan.digit_bits = ceil_div(key_bits, plan.passes);
  plan.digits = static_cast<uint32_t>(smaller(1 << plan.digit_bits, job.indices.bound + 1));
  const int64_t tiles = larger(ceil_div(job.count, kSortTile), 1);
  plan.span = static_cast<uint32_t>(ceil_div(tiles, kBlocksPerSm * sm_count) * kSortTile);
  plan.blocks = static_cast<uint32_t>(ceil_div(tiles * kSortTile, plan.span));
  plan.scans = plan.blocks > kMaxUnscannedBlocks;
  const int64_t pair_bytes = plan.passes > 1 ? 8 * job.count : 0;
  plan.pairs_at[0] = round_up(4 * int64_t{plan.digits} * (plan.blocks + 1), kWidestWord);
  plan.pairs_at[1] = plan.pairs_at[0] + pair_bytes;
  plan.workspace_bytes = plan.pairs_at[1] + pair_bytes;
  return plan;
}

}  // namespace gpuops
