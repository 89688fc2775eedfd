// How a GPU shares out the jobs of plan/reduce/segments.h.
//
// Entries and the ends of groups are merged into one path, which is cut into equal tiles (merge
// path). A hub or a million empty groups then cost no more than their bytes. A block takes one tile
// and one slice of the columns. Its threads form sub-warps, which lie along a row.
//
// Partials are joined in a fixed order: those of sub-warps by a scan in shared memory, and those of
// tiles by a second kernel.
#pragma once

#include "plan/chip.h"
#include "plan/reduce/segments.h"

namespace gpuops {

constexpr int kSegmentThreads = 256, kStagedPerThread = 8;
constexpr int kMaxTileSteps = kSegmentThreads * kStagedPerThread;
constexpr int kMaxLanes = 32, kRaggedVector = 4;

struct TileStart {
  uint32_t group, entry;
};

struct SegmentPlan {
  int vector;         // values that a thread loads as one
  FastDivider lanes;  // threads in a sub-warp
  uint32_t subwarps;  // which may leave a few threads over
  uint32_t steps;     // of the path, in a tile
  FastDivider tiles;
  uint32_t slices;
  FastDivider per_head;  // vectors
  FastDivider heads;
  // Whether a partition kernel finds where each tile starts. With few tiles, each block searches
  // for its own start, which saves that launch.
  bool is_cut_first;
  // The workspace has each tile's start, and then its two partials for each column: that of the
  // first group that ends in it, and that of the group that goes on. One tile needs none.
  int64_t partials_at, workspace_bytes;
  bool is_ragged;  // a vector is not aligned, and its values move one by one

  int64_t blocks() const { return int64_t{tiles.divisor} * slices; }
};

// The other reductions, and all EntryJobs, have one vector of 16 bytes of sums, or single values.
constexpr bool has_every_vector(Reduction r) {
  return r == Reduction::kSum || r == Reduction::kExtreme;
}

SegmentPlan plan_segments(const SegmentJob& job, const Chip& chip);
SegmentPlan plan_entries(const EntryJob& job, const Chip& chip);
// A sub-warp takes kStagedPerThread entries, which it holds in registers.
SegmentPlan plan_softmax(const SoftmaxJob& job, const Chip& chip);

}  // namespace gpuops
