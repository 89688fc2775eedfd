// The stores of a product with a Fusion. As in TileStore, each warp takes its own 16 rows of a
// block, 64 columns at a time. They pass through shared memory, so that a lane writes whole
// vectors.
#pragma once

#include "kernels/gemm/sm80/fragment.cuh"
#include "kernels/gemm/sm90/main_loop.cuh"
#include "kernels/gemm/sm90/tile_store.cuh"

namespace gpuops::kernels::sm90 {

// What both stores know. In a tile, `column` and `end_column` count the activation's result.
template <class Tile>
class FusedStore {
 public:
  static constexpr uint32_t kUse = kFusedUse;

  template <class Job>
  GPUOPS_DEVICE FusedStore(const Job& job, char* buffers, int consumer_warp)
      : fusion_(job.fusion),
        buffer_(buffers + consumer_warp * Tile::kBuffersPerWarp * kWarpBufferBytes),
        first_row_(consumer_warp % Tile::kReadingWarps * kWarpRows) {}

  GPUOPS_DEVICE void drain() const {}

 protected:
  using T = typename Tile::Result;
  static constexpr int kBoxes = Tile::kColumns / kBoxColumns, kPerBox = kBoxColumns / 2;

  const Fusion& fusion_;
  char* const buffer_;
  const int first_row_;
};

// A gated tile has its gates in the first half of its boxes, and their values in the second, so one
// thread holds both.
template <class Tile>
class ActivationStore : public FusedStore<Tile> {
  using Base = FusedStore<Tile>;
  using Base::buffer_, Base::first_row_, Base::fusion_, Base::kBoxes, Base::kPerBox;
  using typename Base::T;

 public:
  using Base::Base;

  // A lane loads the bias of two columns of each box.
  GPUOPS_DEVICE void prepare(const OutputTile& to) {
    if (!to.bias.data) return;
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      const int column = smaller(column_of(to, box) + 2 * lane(), to.end_column - 2);
      bias_[box] = *reinterpret_cast<const uint32_t*>(
          to.bias.at<T>(0, column + (holds_values(box) ? to.end_column : 0)));
    }
  }

  GPUOPS_DEVICE void finish(Accumulators<Tile>& acc, const OutputTile& to) const {
#pragma unroll
    for (int block = 0; block < Tile::kRowBlocks; ++block) {
      const int row = to.row + 64 * block + first_row_;
      if (row >= to.end_row) return;
      // Values come before their gates.
#pragma unroll
      for (int box = kBoxes - 1; box >= 0; --box) {
        if (column_of(to, box) < to.end_column) finish_box(acc[block].at, box, row, to);
      }
    }
  }

 private:
  GPUOPS_DEVICE bool is_gated() const { return kBoxes % 2 == 0 && fusion_.activation.is_gated; }
  GPUOPS_DEVICE bool holds_values(int box) const { return is_gated() && box >= kBoxes / 2; }

  GPUOPS_DEVICE int column_of(const OutputTile& to, int box) const {
    return to.column + (holds_values(box) ? box - kBoxes / 2 : box) * kBoxColumns;
  }

  GPUOPS_DEVICE void finish_box(float* acc, int box, int row, const OutputTile& to) const {
    Pack<T, 2> pair;
    const Results<float> results =
        apply_epilogue<kPerBox>(acc + box * kPerBox, to.bias.data, [&](int i) {
          if (i % 4 == 0) pair = bit_cast<Pack<T, 2>>(__shfl_sync(~0u, bias_[box], i + lane() % 4));
          return pair.at[i % 2];
        });
    const int column = column_of(to, box), width = to.end_column;
    if (fusion_.preactivation) {
      T* const half = reinterpret_cast<T*>(fusion_.preactivation) + (holds_values(box) ? width : 0);
      store(results, half, is_gated() ? 2 * width : width, row, column, to);
    }
    if (holds_values(box)) return;
    const bool has_partner = box < kBoxes / 2 && is_gated();
    results.activate<kPerBox>({fusion_.activation.function, has_partner},
                              Results<float>(acc + (box + kBoxes / 2) % kBoxes * kPerBox));
    store(results, reinterpret_cast<T*>(to.c.data), width, row, column, to);
  }

  GPUOPS_DEVICE void store(Results<float> results, T* tensor, uint32_t pitch, int row, int column,
                           const OutputTile& to) const {
    __syncwarp();
    const StagedBox<T> staged{buffer_};
    staged.stage(results);
    __syncwarp();
    staged.write(tensor, pitch, row, column, to);
  }

  uint32_t bias_[kBoxes];
};

template <class Tile>
class GradientStore : public FusedStore<Tile> {
  using Base = FusedStore<Tile>;
  using Base::buffer_, Base::first_row_, Base::fusion_, Base::kBoxes, Base::kPerBox;
  using typename Base::T;

 public:
  using Base::Base;

  GPUOPS_DEVICE void prepare(const OutputTile& to) { gradient_.load(fusion_, place_of(to, 0)); }

  // Only the step that names accumulators is unrolled over fragments.
  GPUOPS_DEVICE void finish(const Accumulators<Tile>& acc, const OutputTile& to) {
    prefetch(to);
    const sm80::StagedFragment fragment{buffer_};
#pragma unroll 1
    for (int i = 0; i < kFragments; ++i) {
      __syncwarp();
#pragma unroll
      for (int j = 0; j < kFragments; ++j) {
        if (i == j) fragment.stage(acc[j / kBoxes].at + j % kBoxes * kPerBox);
      }
      __syncwarp();
      gradient_.finish(fragment, fusion_, place_of(to, i));
      if (i + 1 < kFragments) gradient_.load(fusion_, place_of(to, i + 1));
    }
  }

 private:
  // A fragment is a warp's rows of one box.
  static constexpr int kFragments = Tile::kRowBlocks * kBoxes;

  GPUOPS_DEVICE int row_of(const OutputTile& to, int fragment) const {
    return to.row + fragment / kBoxes * 64 + first_row_;
  }

  static GPUOPS_DEVICE int column_of(const OutputTile& to, int fragment) {
    return to.column + fragment % kBoxes * kBoxColumns;
  }

  // A lane asks for one half of one row. Asked for before the main loop, it would be evicted again.
  GPUOPS_DEVICE void prefetch(const OutputTile& to) const {
    const int halves = fusion_.activation.halves(), half = lane() / kWarpRows;
#pragma unroll
    for (int block = 0; block < Tile::kRowBlocks; ++block) {
      const int64_t row = row_of(to, block * kBoxes) + lane() % kWarpRows;
      const int first = to.column + (block == 0 ? kBoxColumns : 0);
      const int end = smaller(to.column + Tile::kColumns, to.end_column);
      if (row < to.end_row && half < halves && first < end) {
        prefetch_to_l2(reinterpret_cast<const T*>(fusion_.gradient.preactivation) +
                           (row * halves + half) * to.end_column + first,
                       sizeof(T) * (end - first));
      }
    }
  }

  GPUOPS_DEVICE sm80::FragmentPlace place_of(const OutputTile& to, int fragment) const {
    return {row_of(to, fragment), column_of(to, fragment), to.end_row, to.end_column};
  }

  sm80::GradientFragment<T> gradient_;
};

}  // namespace gpuops::kernels::sm90
