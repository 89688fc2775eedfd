// The vectorised routines. One source is compiled for each instruction set, and one table of them
// is chosen at run time.
#pragma once

#include "cpu/gemm/product.h"
#include "cpu/reduce/segments.h"
#include "plan/copy/copy.h"
#include "plan/loss/cross_entropy.h"
#include "plan/moe/moe.h"
#include "plan/reduce/scatter.h"
#include "plan/tables/row_sums.h"

namespace gpuops::cpu {

// to[column][row] = from[row][column], in words of `word` bytes. Pitches are in bytes.
struct TransposeTile {
  char* to;
  int64_t to_pitch;
  const char* from;
  int64_t from_pitch;
  int64_t rows, columns, word;
};

// A tile's sides span whole cache lines, and it takes at most 16 KiB.
constexpr int64_t transpose_tile_side(int64_t word) { return word <= 4 ? 64 : 32; }

// A contiguous line from one word again and again (step 0), or from every second word (step 2).
struct SteppedLine {
  char* to;
  const char* from;
  int64_t count, word, step;
};

// Compilers turn loops over up to this many planes into shuffles.
constexpr int kMaxPlanes = 4;

struct Placement {
  int64_t row;  // -1 for none
  int64_t offset;
};

// A rectangle of the result, for one batch and one outer point, and the positions that go there.
struct ResultBlock {
  const char* source;
  const Placement* placements;
  int64_t count;
  char* result;    // at row 0 and column 0, which need not be in the block
  float* scratch;  // as large as the block, for half types
  int64_t first_row, rows, first_column, columns;
  // Whether these are the first placements of the block, and the last.
  bool starts = true, finishes = true;
};

// Result row r is the sum of the source rows at offsets[starts[r]] up to offsets[starts[r + 1]].
struct SortedRows {
  const char* source;
  const int64_t* offsets;
  const int64_t* starts;
  int64_t count;
  char* result;
};

// One product, on the calling thread.
using Multiply = void (*)(const Product&);

struct SimdTable {
  const char* matmul_name;
  int vector_bytes;
  void (*copy_vectors)(char* to, const char* from, int64_t bytes);
  void (*transpose)(const TransposeTile&);
  void (*copy_stepped)(const SteppedLine&);
  void (*copy_planes)(const Interleave&, CopyDirection, int64_t begin, int64_t end);
  void (*add_to_block)(const ScatterJob&, const ResultBlock&);
  void (*sum_rows)(const ScatterJob&, const SortedRows&);
  Multiply multiply, multiply_skinny;
  void (*activate_rows)(const ActivationJob&, int64_t begin, int64_t end);
  void (*differentiate_rows)(const ActivationGradientJob&, int64_t begin, int64_t end);
  void (*combine_rows)(const CombineJob&, int64_t begin, int64_t end);
  void (*reduce_pieces)(const SegmentJob&, const SegmentShare&);
  void (*join_pieces)(const SegmentJob&, int64_t group, char* partials);
  void (*compute_entries)(const EntryJob&, int64_t first_group, int64_t begin, int64_t end);
  void (*sum_runs)(const TableSumJob&, int64_t first, int64_t end);
  void (*cross_entropy_row)(const CrossEntropyJob&, int64_t row);
  void (*expand_rows)(const DequantizeJob&, int64_t begin, int64_t end);
  void (*multiply_packed_rows)(const Product&, const PackedMatrices&, int64_t matrix,
                               int64_t first);
};

extern const SimdTable kPortableTable, kAvx2Table, kAvx512Table;

// The best table that the processor and the feature cap allow.
const SimdTable& simd();

// For bfloat16 operands that each have a contiguous side. Null without the instruction for it.
Multiply bfloat16_routine();
void multiply_bfloat16_pairs(const Product& product);

// Intel's AMX, which PyTorch uses for bfloat16 and these kernels do not.
bool has_tile_units();

// Aligned memory of the calling thread, kept from call to call. It holds packed operands.
char* thread_scratch(size_t bytes);

int64_t second_level_cache_bytes();

}  // namespace gpuops::cpu
