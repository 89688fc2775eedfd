// scatter_sum as [batches, outer, per_batch, inner] summed into [batches, outer, bound, inner].
#pragma once

#include "base/dtype.h"
#include "plan/index/indices.h"

namespace gpuops {

// The operands of ScatterJob::positions.
enum ScatterOperand { kScatterSource, kScatterIndex };

// Kernels take each group of axes by value. A source with more, after merging, is compacted first.
constexpr size_t kMaxScatterAxes = 6;

// Strides are in bytes. The result is contiguous; neither it nor the source is empty.
struct ScatterJob {
  DType dtype;
  const char* source;
  char* result;
  Indices indices;
  int64_t batches;
  Axes<2> positions;  // every index of every batch
  Axes<1> outer;
  Axes<1> inner;

  int64_t per_batch() const { return count_points(positions) / batches; }
  int64_t result_rows() const { return batches * indices.bound; }

  bool inner_is_contiguous() const {
    return inner.empty() || (inner.size() == 1 && inner[0].stride[0] == bytes_of(dtype));
  }
};

}  // namespace gpuops
