// How a GPU shares out groups whose lengths the host never learns. A first kernel cuts each group
// into parts and counts them in a table, which later kernels search.
#pragma once

#include "plan/chip.h"
#include "plan/gemm/grouped.h"

namespace gpuops {

// Rows and groups together, so that no sum of rows and parts leaves 31 bits.
constexpr int64_t kMaxGroupedRows = int64_t{1} << 30;

// One for each group, and one more for the end.
struct GroupStart {
  uint32_t row, part;
};

struct GroupPart {
  uint32_t group, first_row, end_row;
  uint32_t first_part, parts;  // of the whole group
};

// When M is cut, a part is a tile's rows, and an empty group has none. When K is cut, every group
// has a part, and those with several keep partial sums that a last kernel adds in order.
struct GroupTable {
  GroupStart* starts;
  uint32_t groups, part_rows;
  uint32_t max_parts;
  char* partials;

  GPUOPS_HOST_DEVICE uint32_t parts() const { return starts[groups].part; }

  // The last group whose `key`, its first row or its first part, is at most `target`.
  GPUOPS_HOST_DEVICE uint32_t find(uint32_t GroupStart::* key, uint32_t target) const {
    return last_at_most(groups, target, [&](uint32_t g) { return starts[g].*key; });
  }

  GPUOPS_HOST_DEVICE GroupPart group(uint32_t g) const {
    const GroupStart first = starts[g], next = starts[g + 1];
    return {g, first.row, next.row, first.part, next.part - first.part};
  }

  GPUOPS_HOST_DEVICE GroupPart part(uint32_t number) const {
    GroupPart found = group(find(&GroupStart::part, number));
    found.first_row += (number - found.first_part) * part_rows;
    found.end_row = smaller(found.end_row, found.first_row + part_rows);
    return found;
  }

  // A group with p > 1 parts has at most 2 (p - 1), so twice the parts that earlier groups have
  // beyond their first is a place that no other group uses.
  template <class Sum>
  GPUOPS_HOST_DEVICE Matrix partial_sums(const GemmLaunch& gemm, const GroupPart& part,
                                         uint32_t number) const {
    const int64_t slot = int64_t{part.first_part - part.group} + number - part.group;
    return {partials + slot * gemm.m * partial_pitch(gemm.n) * sizeof(Sum), partial_pitch(gemm.n),
            1};
  }
};

// The results whose rows past the last offset become zeros. An unused one has rows of no bytes.
struct ClearedRows {
  char* data;
  int64_t row_bytes;
};

struct SpareRows {
  ClearedRows of[2];
};

SpareRows spare_rows_of(const GroupedGemm& job, const Fusion& fusion);

struct GroupPlan {
  int64_t part_rows, max_parts, partial_bytes;
};

GroupPlan plan_groups(const GroupedGemm& job, TileShape tile, const Chip& chip);

// The side of the portable kernel's square tiles.
int simt_tile_side(const GroupedGemm& job);

}  // namespace gpuops
