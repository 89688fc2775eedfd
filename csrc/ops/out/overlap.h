// Whether strided views share a byte. Views that interleave without touching do not.
#pragma once

#include <c10/util/SmallVector.h>

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

namespace gpuops {

// The bytes of a view that is not empty: `element_bytes` at `start`, repeated along each step.
struct Footprint {
  struct Step {
    int64_t stride;  // in bytes
    int64_t most;    // how often it may be taken: the length, less one
  };

  int64_t start;
  int64_t element_bytes;
  c10::SmallVector<Step, 6> steps;

  int64_t end() const;
};

// All three are exact, but for strides so tangled that the search gives up and reports an overlap.
bool overlaps_itself(const Footprint& view);
bool overlap(const Footprint& a, const Footprint& b);
// The positions of two views that overlap, the lower one first.
std::optional<std::pair<size_t, size_t>> find_overlap(const std::vector<Footprint>& views);

}  // namespace gpuops
