// The general copy: runs of bytes along any axes. Threads are laid out along the destination,
// because stores that cover part of a sector cost far more than untidy loads.
#include "kernels/common/shares.cuh"
#include "kernels/copy/table.cuh"

namespace gpuops::kernels {
namespace {

template <class Share>
GPUOPS_DEVICE void copy_shares(const PieceBlock& piece) {
  constexpr int kCount = Share::kPerThread;
  const Shares<kCount, 2> shares(piece.block, piece.entry.shares, piece.axes, piece.entry.rank);
  const uint32_t run = piece.entry.run;
  pdl_wait();
  Share held[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (!shares.has(i)) continue;
    held[i].load(piece.to + shares.offset[i][kTo], piece.from + shares.offset[i][kFrom],
                 shares.number[i], run);
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (shares.has(i)) held[i].store(piece.to + shares.offset[i][kTo], shares.number[i], run);
  }
}

// The word is chosen per block, so one misaligned piece slows no other.
template <int Bytes>
__global__ void __launch_bounds__(kCopyThreads)
    runs_kernel(const __grid_constant__ Table<Bytes> table) {
  const PieceBlock piece = find_piece(table);
  const RunCut cut = piece.entry.cut;
  if (cut.word == 16) return copy_shares<WordShare<Word16>>(piece);
  if (cut.word == 8) return copy_shares<WordShare<uint64_t>>(piece);
  if (cut.word == 4) return copy_shares<WordShare<uint32_t>>(piece);
  if (cut.word == 2 && cut.in_slots) return copy_shares<SlotShare<uint16_t>>(piece);
  if (cut.word == 2) return copy_shares<WordShare<uint16_t>>(piece);
  if (cut.in_slots) return copy_shares<SlotShare<uint8_t>>(piece);
  copy_shares<WordShare<uint8_t>>(piece);
}

}  // namespace

void copy_runs(const CopyLaunch& copy, Stream stream) {
  with_table(copy, [&](const auto& table) {
    launch_pdl(runs_kernel<sizeof(table.bytes)>, copy.blocks, kCopyThreads, stream, table);
  });
}

}  // namespace gpuops::kernels
