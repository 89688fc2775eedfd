// Narrow pieces that lie side by side in the rows of the whole. A block holds a tile of rows in
// shared memory. The whole moves as vectors along its rows, each piece moves as vectors along its
// own memory, and the words change order only inside shared memory.
#include "kernels/common/line_tile.cuh"
#include "kernels/copy/table.cuh"

namespace gpuops::kernels {
namespace {

// Vectors of strands that a thread loads before it uses the first.
constexpr int kStrandBatch = 3;

// One vector of a strand, and the words in the tile that it is made of.
template <class Word>
struct StrandVector {
  static constexpr int kWords = strand_vector_words(sizeof(Word));
  using Value = Pack<Word, kWords>;

  char* global = nullptr;  // null once there is nothing left to do
  uint32_t at, column, width;

  // Finds vector `v` of the tile. One that is not whole, dense and aligned moves at once, by words.
  template <bool ToShared>
  GPUOPS_DEVICE void find(uint32_t v, const LineTile& tile, int64_t first_row,
                          const StrandEntry* strands, uint32_t count, FastDivider per_column) {
    const StrandEntry strand = strands[last_at_most(
        count, per_column.divide(v), [strands](uint32_t s) { return strands[s].start; })];
    width = strand.width;
    const uint32_t word = (v - strand.start * per_column.divisor) * kWords;
    uint32_t row = word / width;
    column = word - row * width;
    at = row * tile.pitch + (strand.start + column) * sizeof(Word);
    const bool is_whole = word + kWords <= tile.rows * width;
    if (strand.pitch == width * sizeof(Word) && address_of(strand.data) % sizeof(Value) == 0 &&
        is_whole) {
      global = strand.data + first_row * strand.pitch + word * sizeof(Word);
      return;
    }
    if (ToShared && is_whole) {
      Value value = load_words(strand.data + (first_row + row) * strand.pitch, strand.pitch);
      return move_words<true>(value, tile);
    }
#pragma unroll 1
    for (int w = 0; w < kWords && row < tile.rows; ++w) {
      exchange<ToShared, Word>(
          tile.shared + row * tile.pitch + (strand.start + column) * sizeof(Word),
          strand.data + (first_row + row) * strand.pitch + column * sizeof(Word));
      if (++column == width) column = 0, ++row;
    }
  }

  // All loads are in flight before the first word is stored.
  GPUOPS_DEVICE Value load_words(const char* row, uint32_t pitch) const {
    Value value;
    const char* from = row + column * sizeof(Word);
    const int32_t gap = pitch - width * sizeof(Word);
    uint32_t row_end = width - column;
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      if (w == row_end) row_end += width, from += gap;
      value.at[w] = reinterpret_cast<const Word*>(from)[w];
    }
    return value;
  }

  template <bool ToShared>
  GPUOPS_DEVICE void move_words(Value& value, const LineTile& tile) {
    const uint32_t gap = tile.pitch - width * sizeof(Word);
    uint32_t row_end = width - column;
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      if (w == row_end) row_end += width, at += gap;
      Word& word = *reinterpret_cast<Word*>(tile.shared + at + w * sizeof(Word));
      (ToShared ? word : value.at[w]) = ToShared ? value.at[w] : word;
    }
  }
};

template <class Word, bool ToShared>
GPUOPS_DEVICE void move_strands(const LineTile& tile, int64_t first_row, const StrandEntry* strands,
                                uint32_t count, FastDivider per_column) {
  using Value = typename StrandVector<Word>::Value;
  constexpr int kBatch = ToShared ? kStrandBatch : 1;
  const uint32_t vectors = tile.width / sizeof(Word) * per_column.divisor;
  for (uint32_t first = threadIdx.x; first < vectors; first += kBatch * kCopyThreads) {
    StrandVector<Word> found[kBatch];
    Word16 held[kBatch] = {};
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      const uint32_t v = first + b * kCopyThreads;
      if (v >= vectors) continue;
      found[b].template find<ToShared>(v, tile, first_row, strands, count, per_column);
      if (ToShared && found[b].global) held[b] = *reinterpret_cast<Word16*>(found[b].global);
    }
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      if (!found[b].global) continue;
      Value value = bit_cast<Value>(held[b]);
      found[b].template move_words<ToShared>(value, tile);
      if (!ToShared) *reinterpret_cast<Word16*>(found[b].global) = bit_cast<Word16>(value);
    }
  }
}

template <class Word, bool Splits, int Bytes>
__global__ void __launch_bounds__(kCopyThreads)
    interleave_kernel(const InterleaveLayout interleave,
                      const __grid_constant__ Table<Bytes> table) {
  __shared__ Word16 shared[kInterleaveTileBytes / sizeof(Word16)];
  __shared__ StrandEntry strands[kMaxGroupStrands];

  const uint32_t band = interleave.groups.divide(blockIdx.x);
  const StrandGroup group =
      table.template entries<StrandGroup>()[blockIdx.x - band * interleave.groups.divisor];
  const int64_t first_row = int64_t{band} * interleave.tile_rows;
  char* const whole = interleave.whole + first_row * interleave.pitch + group.column;
  const LineTile tile{
      reinterpret_cast<char*>(shared) + address_of(whole) % kWidestWord,
      whole,
      interleave.pitch,
      group.tile_pitch,
      static_cast<uint32_t>(smaller(interleave.rows - first_row, interleave.tile_rows)),
      group.width};
  if (threadIdx.x < group.count) {
    strands[threadIdx.x] = table.template tail<StrandEntry>(group.strands_at)[threadIdx.x];
  }

  pdl_wait();
  if (Splits) move_lines<Word, true>(tile);
  __syncthreads();
  move_strands<Word, !Splits>(tile, first_row, strands, group.count, interleave.vectors_per_column);
  if (Splits) return;
  __syncthreads();
  move_lines<Word, false>(tile);
}

}  // namespace

void copy_interleave(const CopyLaunch& copy, Stream stream) {
  with_word_type(copy.word, [&](auto word) {
    with_table(copy, [&](const auto& table) {
      using Word = decltype(word);
      constexpr int kBytes = sizeof(table.bytes);
      launch_pdl(copy.direction == CopyDirection::kSplit ? interleave_kernel<Word, true, kBytes>
                                                         : interleave_kernel<Word, false, kBytes>,
                 copy.blocks, kCopyThreads, stream, copy.interleave, table);
    });
  });
}

}  // namespace gpuops::kernels
