// split, concat and vstack as one job: pieces against a whole, in either direction.
#pragma once

#include "base/axes.h"

namespace gpuops {

enum class CopyDirection : uint8_t { kSplit, kConcat };

// A piece has the whole's shape, but for its length along the axis. It is never empty.
struct Piece {
  char* data;
  int64_t length;
  // Element strides of the last `rank` dimensions. Any before those have length 1.
  const int64_t* strides;
  int rank;
};

struct CopyJob {
  CopyDirection direction;
  int64_t element_bytes;
  char* whole;
  const int64_t* sizes;
  const int64_t* strides;
  int rank;
  int axis;
  std::vector<Piece> pieces;
};

// The operands of a copy's axes, whose strides are in bytes.
enum CopyOperand { kFrom, kTo };

// Neighbouring pieces with one shape and layout. Each is a run of bytes, contiguous on both sides,
// repeated along `axes` in the destination's order.
struct Series {
  int64_t run;
  Axes<2> axes;
  char* whole;
  int64_t whole_step;
  const Piece* pieces;
  int64_t count;
};

// A piece that is `width` bytes of each row of the whole, starting at byte `column`.
struct Strand {
  char* data;
  int64_t pitch;
  int64_t column;
  int64_t width;
};

// Narrow pieces that lie side by side. Copied one by one, each would touch every cache line of the
// whole, so they are copied together, a tile of rows at a time.
struct Interleave {
  char* whole = nullptr;
  int64_t rows = 0;
  int64_t pitch = 0;
  std::vector<Strand> strands;
};

struct CopyPlan {
  std::vector<Series> series;
  Interleave interleave;
};

// What a device gains from interleaving.
struct InterleaveRule {
  int64_t widest_strand;
  // Pieces that start and end on multiples of this many bytes copy well alone.
  int64_t tidy_bytes;
  // Interleaving saves a little on every run. With fewer than this, it does not repay its set-up.
  int64_t min_runs;
};

// The plan points into job.pieces.
CopyPlan plan_copy(const CopyJob& job, const InterleaveRule& rule);

// The axis along which the source is contiguous, if the destination is contiguous along axis 0
// instead and both are long enough to fill part of a tile. Otherwise 0.
size_t transposed_axis(const Series& series);

}  // namespace gpuops
