// What an index means.
#pragma once

#include <string_view>

#include "base/axes.h"

namespace gpuops {

enum class IndexMode : uint8_t { kRaise, kStrict, kZero, kPad };

// Whether an index that names no row is an error. Otherwise it stands for zeros.
GPUOPS_HOST_DEVICE bool fails_outside(IndexMode mode) {
  return mode == IndexMode::kRaise || mode == IndexMode::kStrict;
}

GPUOPS_HOST_DEVICE bool counts_from_end(IndexMode mode) {
  return mode == IndexMode::kRaise || mode == IndexMode::kZero;
}

// The operator to name when a kernel reports a bad index. Kernels take it by value.
struct OpName {
  char text[16];

  static OpName of(std::string_view name) {
    OpName held{};
    name.copy(held.text, sizeof(text) - 1);
    return held;
  }
};

struct Indices {
  const char* data;
  int64_t bound;
  bool is_int64;
  IndexMode mode;
  OpName op;

  GPUOPS_HOST_DEVICE int64_t load(int64_t byte_offset) const {
    return is_int64 ? *reinterpret_cast<const int64_t*>(data + byte_offset)
                    : *reinterpret_cast<const int32_t*>(data + byte_offset);
  }

  // The row in [0, bound) that `index` names, or -1 for none.
  GPUOPS_HOST_DEVICE int64_t row_of(int64_t index) const {
    if (index < 0 && counts_from_end(mode)) index += bound;
    return static_cast<uint64_t>(index) < static_cast<uint64_t>(bound) ? index : -1;
  }
};

// Checks indices that no other kernel would read, because the result is empty.
struct IndexCheck {
  Indices indices;
  Axes<1> axes;
};

}  // namespace gpuops
