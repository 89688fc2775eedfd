// A scatter_sum as kernel arguments, in three designs that each give the same bits on every run. In
// the first two, every result row has one owner, which sums its source rows in an order that
// depends only on the indices, and writes once.
#pragma once

#include <optional>

#include "plan/reduce/scatter.h"
#include "plan/reduce/segment_launch.h"

namespace gpuops {

// A group of axes, for one operand.
struct Nest {
  int rank;
  int64_t size[kMaxScatterAxes], stride[kMaxScatterAxes];

  template <size_t Operands>
  static Nest of(const Axes<Operands>& axes, int operand) {
    Nest nest{};
    for (const auto& axis : axes) {
      nest.size[nest.rank] = axis.size;
      nest.stride[nest.rank++] = axis.stride[operand];
    }
    return nest;
  }
};

// What all scatter kernels know. A thread sums one column: `vector` neighbouring values.
struct ScatterLayout {
  DType dtype;
  int vector;
  const char* source;
  char* result;
  Indices indices;
  uint32_t batches, per_batch;
  int64_t outer_points, inner_columns;
  Nest source_positions, index_positions, outer, inner;

  GPUOPS_HOST_DEVICE uint32_t positions() const { return batches * per_batch; }
  GPUOPS_HOST_DEVICE int64_t rows() const { return batches * indices.bound; }
  GPUOPS_HOST_DEVICE int64_t columns() const { return outer_points * inner_columns; }
  int64_t sum_bytes() const { return vector * (is_half(dtype) ? 4 : bytes_of(dtype)); }
};

ScatterLayout lay_out(const ScatterJob& job);

// Filtering. Each block reads all the indices of a batch, lists those of the rows it owns, sorts
// the list in shared memory, and sums a slice of columns.
//
// With many indices, a frequent row would keep its block busy long after the others. A first launch
// then combines: it takes positions a chunk at a time, and replaces those of any row that is
// frequent in the chunk by one partial sum.

constexpr int kFilterThreads = 512;
constexpr int kFilterListLength = 4096, kMaxUncombined = kFilterListLength;
constexpr int kChunkBits = 8, kChunkLength = 1 << kChunkBits;
constexpr int kMinCombined = 8, kPartialsPerChunk = kChunkLength / kMinCombined;

struct FilterPlan {
  uint32_t blocks;  // 0 if filtering does not suit the job
  // Here a column is 16 bytes of sums. Its values are neighbours if they can load as one. Otherwise
  // they lie `inner_columns` apart, so that neighbouring threads still load neighbours.
  bool is_packed;
  uint32_t width, columns;
  FastDivider inner_columns;
  int class_bits;  // log2 of the blocks that share out the rows
  int lane_bits;   // log2 of the columns in a slice
  FastDivider slices;
  uint32_t chunks;
  int chunk_bits;  // to number the chunks
  bool combines;
  int chunk_lane_bits;
  FastDivider chunk_slices;
  int64_t workspace_bytes;

  // The low bits of a mixed row name its block, so neighbouring rows go to different blocks, and so
  // do rows a round number apart. Mixing twice gives the row back.
  GPUOPS_HOST_DEVICE uint32_t class_mask() const { return (1u << class_bits) - 1; }
  GPUOPS_HOST_DEVICE uint32_t mix(uint32_t row) const {
    return row ^ (row >> class_bits & class_mask());
  }
};

FilterPlan plan_filter(const ScatterLayout& layout, const Chip& chip);

// Sorting. sort_index orders the positions by row, and gather_reduce's kernels sum them.

struct SortedPositions {
  int32_t* keys;
  uint32_t *order, *offsets;
};

// Empty where the source is not rows of floating-point values, where they are wide, or where the
// workspace would be too large.
std::optional<SegmentJob> as_segments(const ScatterLayout& layout, const SortedPositions& sorted,
                                      const Chip& chip);

// Then threads lie along the result. Every aligned stretch of kFanOut positions that lies within
// one row is summed into a partial, and so on upwards, so no thread has a long sum.

constexpr int kFanOutBits = 5, kFanOut = 1 << kFanOutBits;
constexpr int kMaxLevels = 6;

struct SortedPlan {
  int levels;
  int64_t level_at[kMaxLevels + 1];  // in bytes
  int64_t workspace_bytes;
};

SortedPlan plan_sorted(const ScatterLayout& layout);

// Fixed point. Ordering the positions of narrow rows takes far longer than adding them. Integers
// need no order, so one pass finds the largest term of each bin (a value of the result), and a
// second scales the terms by it and adds them with atomics, in 64-bit limbs.

GPUOPS_HOST_DEVICE constexpr int limbs_of(int bytes, bool is_integer) {
  return bytes == 8 && !is_integer ? 2 : 1;
}

constexpr int kFixedThreads = 256, kTermsPerThread = 4;

struct FixedPlan {
  uint32_t bins;  // 0 if fixed point does not suit the job
  uint32_t terms, blocks;
  FastDivider width, positions, per_batch;  // terms are numbered as [outer, positions, width]
  int limb_bits;                            // of a term; the rest is room for the sum
  int64_t largest_at, workspace_bytes;
};

FixedPlan plan_fixed_point(const ScatterLayout& layout, const FilterPlan& filter, const Chip& chip);

}  // namespace gpuops
