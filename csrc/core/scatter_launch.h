// A scatter_sum as kernel arguments. Every result row has one owner, which sums its source rows in
// an order that depends only on the indices, and writes once. So there are no atomics on values and
// no zero-fill, and the bits are the same on every run.
#pragma once

#include "core/chip.h"
#include "core/scatter.h"

namespace gpuops {

// A group of axes, for one operand.
struct Nest {
  int rank;
  int64_t size[kMostScatterAxes], stride[kMostScatterAxes];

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
  Number number;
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
  int64_t sum_bytes() const { return vector * (is_half(number) ? 4 : bytes_of(number)); }
};

ScatterLayout lay_out(const ScatterJob& job);

// One launch. Each block scans all the indices of a batch, keeps those of the rows it owns, sorts
// them in shared memory, and sums a slab of columns.

constexpr int kScanThreads = 512;
constexpr int kScanListLength = 4096;

struct ScanPlan {
  uint32_t blocks;  // 0 if scanning does not suit the job
  int class_bits;   // a block owns the rows with one value of this many low bits
  int lane_bits;    // log2 of the columns in a slab
  int position_bits;
  uint32_t slabs;
  // Half types: room for float32 sums, used by blocks whose list fills up.
  int64_t carry_bytes;
};

ScanPlan plan_scan(const ScatterLayout& layout, const Chip& chip);

// Several launches. Positions are sorted by row. Every aligned stretch of kFanOut positions that
// lies within one row is summed into a partial, and so on upwards, so no thread has a long sum.

constexpr int kFanOutBits = 5, kFanOut = 1 << kFanOutBits;
constexpr int kMostLevels = 6;

struct SortedPlan {
  int key_bits;
  int levels;
  int64_t level_at[kMostLevels + 1];  // in bytes; the row starts lie at level_at[0] == 0
  int64_t workspace_bytes;
};

SortedPlan plan_sorted(const ScatterLayout& layout);

}  // namespace gpuops
