// A copy plan as tables that travel in kernel arguments. Nothing is uploaded, so a captured graph
// holds its own copy of every table.
#pragma once

#include <functional>

#include "plan/chip.h"
#include "plan/copy/copy.h"
#include "plan/copy/slots.h"

namespace gpuops {

enum class CopyKernel : uint8_t { kRuns, kTransposed, kInterleave };

// Pieces that one kernel moves in one way. Their axes and addresses lie in the table's tail.
struct SeriesEntry {
  char* whole;
  int64_t whole_step;
  uint32_t first_block;
  FastDivider blocks_per_piece;
  uint32_t run;
  uint32_t shares;  // of one piece
  uint16_t axes_at, pieces_at;
  uint8_t rank;
  RunCut cut;
  // Transposes only. Axis 0 is contiguous in the destination, and axis 1 in the source.
  uint8_t along_bits, across_bits;
  bool loads_vectors, stores_vectors;
};

// A tile of a transpose. Its sides are powers of two, chosen to fit the pieces.
constexpr int kTransposeTileBytes = 16 << 10;

// Strands that share a tile. They lie in the table's tail.
struct StrandGroup {
  int64_t column;
  uint16_t strands_at, count;
  uint16_t width;       // in bytes
  uint16_t tile_pitch;  // in bytes; equal to the whole's pitch modulo 16, so vectors stay aligned
};

struct StrandEntry {
  char* data;
  uint32_t pitch;         // in bytes
  uint16_t start, width;  // in words, within the group
};

constexpr int kInterleaveTileBytes = 24 << 10;
constexpr int kMaxGroupStrands = 128;

// How many words of a strand one thread moves as a vector.
GPUOPS_HOST_DEVICE constexpr int strand_vector_words(int word) { return kWidestWord / word; }

struct InterleaveLayout {
  char* whole;
  int64_t rows, pitch;
  uint32_t tile_rows;
  FastDivider groups;
  FastDivider vectors_per_column;  // in a tile, per word of a strand's width
};

using TableBytes = SmallVector<char, kSmallTableBytes>;

// One launch: `count` entries of one size, then a tail into which they point by byte offsets.
struct CopyLaunch {
  CopyKernel kernel;
  CopyDirection direction;
  int word = 0;  // kInterleave
  InterleaveLayout interleave{};
  uint32_t blocks = 0, count = 0;
  TableBytes entries, tail;

  int bytes() const { return static_cast<int>(entries.size() + tail.size()); }
};

// Plans the job for a GPU, and calls launch() for each table.
void for_each_copy_launch(const CopyJob& job, const Chip& chip,
                          const std::function<void(const CopyLaunch&)>& launch);

}  // namespace gpuops
