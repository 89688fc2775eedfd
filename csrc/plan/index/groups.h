// Rows that are picked by an index and cut into groups.
#pragma once

#include "plan/index/indices.h"

namespace gpuops {

// How the error about a last offset that falls short goes on. A GPU needs it as a literal.
#define GPUOPS_OFFSETS_ARE_ENDS                                                                 \
  "Offsets are where groups end, and not where they start as in embedding_bag. If the rest is " \
  "padding, pass padded=True"

// Where each group ends. The values stay on the device.
struct Groups {
  Indices ends;    // whose bound is the number of rows
  int64_t stride;  // in bytes
  int64_t count;
  bool is_padded = true;  // whether rows may follow the last group

  GPUOPS_HOST_DEVICE int64_t rows() const { return ends.bound; }
  GPUOPS_HOST_DEVICE int64_t start(int64_t group) const { return group ? end(group - 1) : 0; }
  GPUOPS_HOST_DEVICE int64_t end(int64_t group) const { return ends.load(group * stride); }

  GPUOPS_HOST_DEVICE bool rises(int64_t start, int64_t end) const {
    return 0 <= start && start <= end && end <= rows();
  }
  GPUOPS_HOST_DEVICE bool allows(int64_t group, int64_t start, int64_t end) const {
    return rises(start, end) && (is_padded || group + 1 < count || end == rows());
  }
};

// Which stored row stands at each position. Without an index, that is the position itself.
struct RowPicker {
  Indices indices;
  int64_t stride;  // in bytes

  GPUOPS_HOST_DEVICE bool has_index() const { return indices.data != nullptr; }
  GPUOPS_HOST_DEVICE int64_t index_at(int64_t position) const {
    return indices.load(position * stride);
  }

  // -1 for a row of zeros.
  GPUOPS_HOST_DEVICE int64_t row_at(int64_t position) const {
    return has_index() ? indices.row_of(index_at(position)) : position;
  }
};

}  // namespace gpuops
