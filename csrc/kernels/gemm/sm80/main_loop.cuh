// A tile's products. Every thread copies and multiplies. cp.async runs several stages ahead of
// ldmatrix, and ldmatrix half a stage ahead of mma.sync, so a step needs one barrier.
#pragma once

#include "kernels/gemm/sm80/fragment.cuh"
#include "kernels/gemm/sm80/stage.cuh"

namespace gpuops::kernels::sm80 {

template <class T, int Number>
struct Tile {
  using Half = T;
  static constexpr Sm80Tile kSizes = kSm80Tiles[Number];
  static constexpr int kRows = kSizes.shape.rows, kColumns = kSizes.shape.columns;
  static constexpr int kWarpRows = kSizes.warp_rows, kFragments = kWarpRows / kFragmentRows;
  static constexpr int kThreads = kSizes.threads(), kBlocksAtOnce = kSizes.blocks_at_once;
  static constexpr int kSharedBytes = kSizes.shared_bytes();
  static constexpr int kStages = kSizes.stages, kStageBytes = kSharedBytes / kStages;
  static constexpr bool kHasBackward = has_backward_epilogue(Number);
  static constexpr int kABytes = kRows * kSm80StepK * 2;

  static_assert(smaller(kBlocksAtOnce, 2) * (kSharedBytes + 1024) <= kSm80SharedBytes + 1024);
  static_assert(kThreads / kWarp * kFragmentBytes <= kSharedBytes,
                "the epilogue reuses the stages");

  // Of this warp's part.
  static GPUOPS_DEVICE int first_row() {
    return threadIdx.x / kWarp % (kRows / kWarpRows) * kWarpRows;
  }
  static GPUOPS_DEVICE int first_column() {
    return threadIdx.x / kWarp / (kRows / kWarpRows) * kFragmentColumns;
  }
};

template <class Tile>
using Accumulators = float[Tile::kFragments][kFragmentPerLane];

// The stored rows along K, where an index picks them. A lane loads one for each step, a step early.
class PickedRows {
  static_assert(kSm80StepK == kWarp);

 public:
  GPUOPS_DEVICE PickedRows(const RowPicker& picker, int end_k) : picker_(picker), end_k_(end_k) {}

  GPUOPS_DEVICE void load(int k) {
    if (k + lane() >= end_k_) return;
    const auto* words =
        reinterpret_cast<const int32_t*>(picker_.indices.data + (k + lane()) * picker_.stride);
    low_ = words[0], high_ = words[picker_.indices.is_int64];
  }

  GPUOPS_DEVICE int32_t loaded() const {
    const uint64_t both = uint64_t(uint32_t(high_)) << 32 | uint32_t(low_);
    return picker_.indices.row_of(picker_.indices.is_int64 ? int64_t(both) : low_);
  }

 private:
  const RowPicker& picker_;
  const int end_k_;
  int32_t low_ = 0, high_ = 0;
};

constexpr GemmOperand kNonePicked = kC;

// Which way each operand is contiguous, and which of them, if any, an index picks along K.
template <bool AIsKMajor, bool BIsKMajor, GemmOperand Picked = kNonePicked>
struct Layouts {};

// The last step of K goes first. It alone may be cut off, so the loop has no bounds to mind.
template <class Tile, bool AIsKMajor, bool BIsKMajor, GemmOperand Picked, class ASource,
          class BSource>
GPUOPS_DEVICE void multiply_tile(Layouts<AIsKMajor, BIsKMajor, Picked>, Accumulators<Tile>& acc,
                                 uint32_t shared, const RowPicker& picker, const ASource& a,
                                 const BSource& b, int first_k, int end_k) {
  const StageCopier<Tile::kRows, AIsKMajor, Tile::kThreads, kA> a_copier(a, picker);
  const StageCopier<Tile::kColumns, BIsKMajor, Tile::kThreads, kB> b_copier(b, picker);
  const int last_k = first_k + larger(end_k - first_k - 1, 0) / kSm80StepK * kSm80StepK;
  PickedRows picks(picker, end_k);
  // Calls copy(copier, stage, row_of) for each operand.
  const auto fill_with = [&](uint32_t stage, int k, int next_k, auto copy) {
    const auto in_order = [k](int i) -> uint32_t { return k + i; };
    const auto picked = [row = Picked == kNonePicked ? 0 : picks.loaded()](int i) {
      return __shfl_sync(~0u, row, i);
    };
    if (Picked != kNonePicked) picks.load(next_k);
    Picked == kA ? copy(a_copier, stage, picked) : copy(a_copier, stage, in_order);
    stage += Tile::kABytes;
    Picked == kB ? copy(b_copier, stage, picked) : copy(b_copier, stage, in_order);
    cp_async_commit();
  };
  const auto fill = [&](uint32_t stage, int k) {
    fill_with(stage, k, k + kSm80StepK, [&](auto& copier, uint32_t to, auto row_of) {
      copier.copy(to, k, k < last_k, row_of);
    });
  };

  const OperandReader<Tile::kRows, AIsKMajor, kA> a_reader(Tile::first_row());
  const OperandReader<Tile::kColumns, BIsKMajor, kB> b_reader(Tile::first_column());
  OperandFragments<Tile::kWarpRows> a_held[2];
  OperandFragments<kFragmentColumns> b_held[2];
  const auto read = [&](uint32_t stage, int half) {
    a_reader.read(a_held[half], stage, half);
    b_reader.read(b_held[half], stage + Tile::kABytes, half);
  };
  const auto multiply = [&](int half) {
#pragma unroll
    for (int i = 0; i < 8 * Tile::kFragments; ++i) {
      const int fragment = i % Tile::kFragments, column = i / Tile::kFragments;
      const uint32_t* const pairs = b_held[half].at[column / 2] + column % 2 * 2;
      mma<typename Tile::Half>(acc[fragment] + 4 * column, a_held[half].at[fragment], pairs[0],
                               pairs[1]);
    }
  };

  if (Picked != kNonePicked) picks.load(last_k);
  fill_with(shared, last_k, first_k, [&](auto& copier, uint32_t to, auto row_of) {
    copier.copy_last(to, last_k, end_k, row_of);
  });
#pragma unroll 1
  for (int s = 1; s < Tile::kStages; ++s)
    fill(shared + s * Tile::kStageBytes, first_k + (s - 1) * kSm80StepK);
  cp_async_wait<Tile::kStages - 1>();
  __syncthreads();
  uint32_t stage = shared;
  read(stage, 0);
#pragma unroll 1
  for (int k = first_k; k <= last_k; k += kSm80StepK) {
    read(stage, 1);
    multiply(0);
    // Past this, the next stage is full, and every warp has read this one.
    cp_async_wait<Tile::kStages - 2>();
    __syncthreads();
    const uint32_t spent = stage;
    stage = stage + Tile::kStageBytes < shared + Tile::kSharedBytes ? stage + Tile::kStageBytes
                                                                    : shared;
    read(stage, 0);
    fill(spent, k + (Tile::kStages - 1) * kSm80StepK);
    multiply(1);
  }
  __syncthreads();
}

}  // namespace gpuops::kernels::sm80
