// How threads share a SegmentJob.
//
// A long group is reduced in pieces, counted from its start, whose partials are then joined in
// order. So the bits depend neither on the number of threads nor on the other groups.
#pragma once

#include "plan/reduce/segments.h"

namespace gpuops::cpu {

constexpr int64_t kPieceEntries = 1024;

// Work is counted in entries plus groups. A share has the pieces that start in [begin, end).
struct SegmentShare {
  int64_t first_group, begin, end;
  char* partials;
};

// Partials are wide [2, width]. Two pieces may start close together: one group's last, and the next
// one's first.
constexpr int64_t partial_number(int64_t group_start, int64_t piece_start) {
  return piece_start / kPieceEntries * 2 + (piece_start == group_start);
}

}  // namespace gpuops::cpu
