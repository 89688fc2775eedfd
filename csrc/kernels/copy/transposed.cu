// Pieces whose source and destination are contiguous along different axes. A tile is read along
// one and written along the other, through shared memory.
#include "kernels/common/shares.cuh"
#include "kernels/copy/table.cuh"

namespace gpuops::kernels {
namespace {

template <class Word>
struct TransposeTile {
  // Four bytes, or one word, after each line spread a column over the banks.
  static constexpr int kPadding = sizeof(Word) < 4 ? 4 / sizeof(Word) : 1;
  static constexpr int kWords = kTransposeTileBytes / sizeof(Word);

  Word* words;
  uint32_t along_bits, across_bits;
  uint32_t along, across;  // the part of the tile that lies inside the piece

  GPUOPS_DEVICE Word& at(uint32_t i, uint32_t j) const {
    return words[(i << across_bits) + i * kPadding + j];
  }

  template <int Count>
  GPUOPS_DEVICE void load(const char* from, uint32_t pitch) const {
    constexpr int kSteps = kWords / Count / kCopyThreads, kBatch = smaller(kSteps, 8);
#pragma unroll 1
    for (int step = 0; step < kSteps; step += kBatch) {
      Pack<Word, Count> held[kBatch] = {};
      const uint32_t first = (step * kCopyThreads + threadIdx.x) * Count;
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        const uint32_t w = first + b * kCopyThreads * Count;
        const uint32_t i = w >> across_bits, j = w - (i << across_bits);
        if (i >= along || j >= across) continue;
        held[b] = *reinterpret_cast<const Pack<Word, Count>*>(from + i * pitch + j * sizeof(Word));
      }
      // Lines are aligned to four bytes at least, so a vector goes in as whole banks.
      using Unit = std::conditional_t<(Count > 1 && sizeof(Word) < 4), uint32_t, Word>;
      constexpr int kUnits = sizeof(held[0]) / sizeof(Unit);
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        const uint32_t w = first + b * kCopyThreads * Count, i = w >> across_bits;
        const auto units = bit_cast<Pack<Unit, kUnits>>(held[b]);
#pragma unroll
        for (int u = 0; u < kUnits; ++u)
          reinterpret_cast<Unit*>(&at(i, w - (i << across_bits)))[u] = units.at[u];
      }
    }
  }

  template <int Count>
  GPUOPS_DEVICE void store(char* to, uint32_t pitch) const {
#pragma unroll 4
    for (uint32_t w = threadIdx.x * Count; w < kWords; w += kCopyThreads * Count) {
      const uint32_t j = w >> along_bits, i = w - (j << along_bits);
      if (i >= along || j >= across) continue;
      Pack<Word, Count> vector;
#pragma unroll
      for (int v = 0; v < Count; ++v) vector.at[v] = at(i + v, j);
      *reinterpret_cast<Pack<Word, Count>*>(to + j * pitch + i * sizeof(Word)) = vector;
    }
  }
};

template <class Word>
GPUOPS_DEVICE void transpose_tile(const PieceBlock& piece, Word16* shared) {
  constexpr int kVector = kWidestWord / sizeof(Word);
  const SeriesEntry& entry = piece.entry;
  const Axis32<2> along = piece.axes[0], across = piece.axes[1];
  const uint32_t tiles_along = ((along.size.divisor - 1) >> entry.along_bits) + 1;
  const uint32_t tiles_across = ((across.size.divisor - 1) >> entry.across_bits) + 1;
  const uint32_t i = piece.block % tiles_along << entry.along_bits;
  const uint32_t j = piece.block / tiles_along % tiles_across << entry.across_bits;
  uint32_t outer[1] = {piece.block / tiles_along / tiles_across};
  uint32_t offset[1][2] = {{i * along.stride[kFrom] + j * across.stride[kFrom],
                            i * along.stride[kTo] + j * across.stride[kTo]}};
  add_offsets(offset, outer, piece.axes + 2, entry.rank - 2);

  const TransposeTile<Word> tile{reinterpret_cast<Word*>(shared), entry.along_bits,
                                 entry.across_bits, along.size.divisor - i,
                                 across.size.divisor - j};
  pdl_wait();
  if (entry.loads_vectors) {
    tile.template load<kVector>(piece.from + offset[0][kFrom], along.stride[kFrom]);
  } else {
    tile.template load<1>(piece.from + offset[0][kFrom], along.stride[kFrom]);
  }
  __syncthreads();
  if (entry.stores_vectors) {
    tile.template store<kVector>(piece.to + offset[0][kTo], across.stride[kTo]);
  } else {
    tile.template store<1>(piece.to + offset[0][kTo], across.stride[kTo]);
  }
}

template <int Bytes>
__global__ void __launch_bounds__(kCopyThreads)
    transposed_kernel(const __grid_constant__ Table<Bytes> table) {
  // Padding adds the most, a half, to a tile of bytes with the shortest lines.
  __shared__ Word16 shared[kTransposeTileBytes * 3 / 2 / sizeof(Word16)];
  const PieceBlock piece = find_piece(table);
  const int word = piece.entry.cut.word;
  if (word == 1) return transpose_tile<uint8_t>(piece, shared);
  if (word == 2) return transpose_tile<uint16_t>(piece, shared);
  if (word == 4) return transpose_tile<uint32_t>(piece, shared);
  if (word == 8) return transpose_tile<uint64_t>(piece, shared);
  transpose_tile<Word16>(piece, shared);
}

}  // namespace

void copy_transposed(const CopyLaunch& copy, Stream stream) {
  with_table(copy, [&](const auto& table) {
    launch_pdl(transposed_kernel<sizeof(table.bytes)>, copy.blocks, kCopyThreads, stream, table);
  });
}

}  // namespace gpuops::kernels
