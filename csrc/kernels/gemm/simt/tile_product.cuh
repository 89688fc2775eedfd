// A square tile of a product on SIMT cores, for any dtype and any strides.
#pragma once

#include "base/word.h"
#include "kernels/common/pdl.h"
#include "kernels/gemm/epilogue.cuh"
#include "plan/gemm/gemm.h"

namespace gpuops::kernels {

constexpr int kTileThreads = 256;
// Small enough that one bad row costs little.
constexpr int kRepairedSide = 64;

// Blocks loop over tiles beyond this many per SM, so a repair that finds nothing to do
// ends quickly.
constexpr int kTileBlocksPerSm = 8;

template <class T>
GPUOPS_DEVICE bool is_nan(T value) {
  return widen(value) != widen(value);
}

// An operand as [lines, K]: rows of a, or columns of b. Outside them it reads as zero.
template <class T>
struct StridedLines {
  Matrix matrix;
  int64_t lines;

  GPUOPS_DEVICE bool is_k_major() const { return matrix.column_stride == 1; }

  // Loads neighbouring lines at one K, if they are contiguous in K. Otherwise it loads
  // one line at every Gap-th K.
  template <int Gap, int Count>
  GPUOPS_DEVICE void load(T (&values)[Count], int64_t line, int64_t k, int64_t end) const {
    const bool by_line = is_k_major();
    const int64_t step = by_line ? matrix.row_stride : Gap * matrix.column_stride;
    const int64_t room = by_line ? lines - line : ceil_div(end - k, Gap);
    const int count = line < lines && k < end ? smaller(room, Count) : 0;
    const T* from = matrix.at<T>(line, k);
#pragma unroll
    for (int i = 0; i < Count; ++i, from += step) values[i] = i < count ? *from : T{};
  }
};

// Where a tile starts in the result, and where the result ends.
class TilePlace {
 public:
  GPUOPS_DEVICE TilePlace(int64_t row, int64_t rows, int64_t column, int64_t columns)
      : row_(row),
        column_(column),
        rows_(smaller(rows - row, kTileThreads)),
        columns_(smaller(columns - column, kTileThreads)) {}

  GPUOPS_DEVICE bool holds(int i, int j) const { return i < rows_ && j < columns_; }

  template <class T>
  GPUOPS_DEVICE T* in(const Matrix& matrix, int i, int j) const {
    return matrix.at<T>(row_, column_) + i * matrix.row_stride + j * matrix.column_stride;
  }

 private:
  int64_t row_, column_;
  int rows_, columns_;  // no more than any tile could use
};

// Threads form a square grid, and each holds kSpan x kSpan sums, in groups of four neighbouring
// rows and columns. A small tile needs a small grid, so several copies of the grid share out K.
template <class T, int Side>
class TileProduct {
 public:
  using Acc = AccOf<T>;

  // Sums a[row + i][k] * b[column + j][k] over k in [begin, end). The whole block must call it.
  template <class A, class B>
  GPUOPS_DEVICE void multiply(const A& a, int64_t row, const B& b, int64_t column, int64_t begin,
                              int64_t end) {
    Slice &a_slice = memory().slices[0], &b_slice = memory().slices[1];
    T next_a[kLoads], next_b[kLoads];
    fetch(next_a, a, row, begin, end);
    fetch(next_b, b, column, begin, end);
    for (int64_t k = begin; k < end; k += kBlockK) {
      stage(a_slice, next_a, a.is_k_major());
      stage(b_slice, next_b, b.is_k_major());
      __syncthreads();
      if (k + kBlockK < end) {
        fetch(next_a, a, row, k + kBlockK, end);
        fetch(next_b, b, column, k + kBlockK, end);
      }
      accumulate(a_slice, b_slice);
      __syncthreads();
    }
  }

  // A small tile is soon summed, so it asks for its bias first. It must do so before store().
  GPUOPS_DEVICE void fetch_bias(const Matrix& bias, const TilePlace& tile) {
#pragma unroll
    for (int i = 0; i < kFinished; ++i) {
      const Spot s = finished_spot(i);
      if (kCopies > 1 && bias.data && tile.holds(s.line, s.along))
        addends_[i] = *tile.in<T>(bias, s.line, s.along);
    }
  }

  // The whole block must call it.
  static GPUOPS_DEVICE bool has_nan(const Matrix& c, const TilePlace& tile) {
    __shared__ uint32_t found;
    if (threadIdx.x == 0) found = false;
    __syncthreads();
#pragma unroll 8
    for (int i = threadIdx.x; i < Side * Side; i += kTileThreads) {
      if (tile.holds(i / Side, i % Side) && is_nan(*tile.in<T>(c, i / Side, i % Side)))
        atomicMax(&found, 1u);
    }
    __syncthreads();
    const bool answer = found;
    __syncthreads();
    return answer;
  }

  // Adds the bias, if it has data, and writes the tile: to repair it, only where it holds NaN. The
  // whole block must call it.
  template <class Stored = T, bool Repairs = false>
  GPUOPS_DEVICE void store(const Matrix& c, const Matrix& bias, const TilePlace& tile) {
    static_assert(!Repairs || kCopies == 1);
    if constexpr (kCopies > 1) {
      add_copies([&](int i, Acc sum) {
        const Spot s = finished_spot(i);
        if (!tile.holds(s.line, s.along)) return;
        Acc total[1] = {sum};
        const auto results = apply_epilogue(total, true, [this, i](int) { return addends_[i]; });
        *tile.in<Stored>(c, s.line, s.along) = results.template at<Stored>(0);
      });
    } else {
#pragma unroll
      for (int i = 0; i < kSpan; ++i) {
        // Loads cannot pass a store that might alias them, so those of a row come first.
        const int r = place(grid_row(), i);
        T addends[kSpan] = {};
#pragma unroll
        for (int j = 0; j < kSpan; ++j) {
          const int s = place(grid_column(), j);
          if (bias.data && tile.holds(r, s)) addends[j] = *tile.in<T>(bias, r, s);
        }
        const auto results =
            apply_epilogue(acc_[i], true, [&addends](int j) { return addends[j]; });
#pragma unroll
        for (int j = 0; j < kSpan; ++j) {
          const int s = place(grid_column(), j);
          if (tile.holds(r, s) && (!Repairs || is_nan(*tile.in<Stored>(c, r, s))))
            *tile.in<Stored>(c, r, s) = results.template at<Stored>(j);
        }
      }
    }
  }

 private:
  static constexpr int kSpan = Side > 64 ? 8 : 4, kGrid = Side / kSpan;
  static constexpr int kCopies = kTileThreads / (kGrid * kGrid);
  // Small tiles wait on memory, so they load as much at once as shared memory holds.
  static constexpr int kLoads = kCopies > 1 && sizeof(Acc) == 4 ? 8 : 4;
  static constexpr int kGap = kTileThreads / Side, kBlockK = kLoads * kGap;
  // Rows of each thread's sums that the copies exchange at once.
  static constexpr int kExchanged = kWidestWord / sizeof(Acc);
  static constexpr int kExchangedAccs = kCopies > 1 ? kExchanged * kGrid * Side : 1;
  static constexpr int kFinishedAtOnce = ceil_div(kExchangedAccs, kTileThreads);
  static constexpr int kFinished = kSpan / kExchanged * kFinishedAtOnce;
  static constexpr uint32_t kNowhere = 1 << 30;

  // Padded, so that stores along K fall in different banks.
  struct alignas(kWidestWord) Slice {
    Acc at[kBlockK][Side + 4];
  };

  union Memory {
    Slice slices[2];
    Acc exchange[kCopies][kExchangedAccs];
  };

  static GPUOPS_DEVICE Memory& memory() {
    __shared__ Memory shared;
    return shared;
  }

  static GPUOPS_DEVICE int grid_column() { return threadIdx.x % kGrid; }
  static GPUOPS_DEVICE int grid_row() { return threadIdx.x / kGrid % kGrid; }
  static GPUOPS_DEVICE int copy() { return kCopies > 1 ? threadIdx.x / (kGrid * kGrid) : 0; }

  struct Spot {
    uint32_t line, along;
  };

  // The row and the column of the i-th sum that this thread finishes for all the copies.
  static GPUOPS_DEVICE Spot finished_spot(int i) {
    const uint32_t at = i % kFinishedAtOnce * kTileThreads + threadIdx.x;
    if (at >= kExchangedAccs) return {kNowhere, 0};
    const int first = i / kFinishedAtOnce * kExchanged;
    return {static_cast<uint32_t>(place(at / Side % kGrid, first + at / Side / kGrid)), at % Side};
  }

  // Calls write(i, sum) for each finished_spot(i), with the copies' sums added in order.
  template <class Write>
  GPUOPS_DEVICE void add_copies(Write write) const {
    auto& exchange = memory().exchange;
#pragma unroll
    for (int first = 0; first < kSpan; first += kExchanged) {
#pragma unroll
      for (int s = 0; s < kExchanged * kSpan; ++s) {
        exchange[copy()][(s / kSpan * kGrid + grid_row()) * Side +
                         place(grid_column(), s % kSpan)] = acc_[first + s / kSpan][s % kSpan];
      }
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kFinishedAtOnce; ++i) {
        Acc sum = 0;
#pragma unroll
        for (int other = 0; other < kCopies; ++other) {
          sum += exchange[other][(i * kTileThreads + threadIdx.x) % kExchangedAccs];
        }
        write(first / kExchanged * kFinishedAtOnce + i, sum);
      }
      __syncthreads();
    }
  }

  // Where a thread's loads start. Neighbouring threads load along whichever side is contiguous.
  static GPUOPS_DEVICE Spot spot(bool along_k) {
    const uint32_t i = threadIdx.x;
    return along_k ? Spot{i / kBlockK * kLoads, i % kBlockK} : Spot{i % Side, i / Side};
  }

  static GPUOPS_DEVICE int place(int thread, int i) { return (i / 4 * kGrid + thread) * 4 + i % 4; }

  template <class Lines>
  static GPUOPS_DEVICE void fetch(T (&values)[kLoads], const Lines& lines, int64_t first, int64_t k,
                                  int64_t end) {
    const Spot s = spot(lines.is_k_major());
    lines.template load<kGap>(values, first + s.line, k + s.along, end);
  }

  static GPUOPS_DEVICE void stage(Slice& slice, const T (&values)[kLoads], bool along_k) {
    if (along_k) {
      const Spot s = spot(true);
#pragma unroll
      for (int i = 0; i < kLoads; ++i) slice.at[s.along][s.line + i] = widen(values[i]);
    } else {
      const Spot s = spot(false);
#pragma unroll
      for (int i = 0; i < kLoads; ++i) slice.at[s.along + i * kGap][s.line] = widen(values[i]);
    }
  }

  GPUOPS_DEVICE void accumulate(const Slice& a, const Slice& b) {
#pragma unroll
    for (int first = 0; first < kBlockK; first += kCopies) {
      const int k = first + copy();
      Acc from_a[kSpan], from_b[kSpan];
#pragma unroll
      for (int i = 0; i < kSpan; ++i) {
        from_a[i] = a.at[k][place(grid_row(), i)];
        from_b[i] = b.at[k][place(grid_column(), i)];
      }
#pragma unroll
      for (int i = 0; i < kSpan; ++i) {
#pragma unroll
        for (int j = 0; j < kSpan; ++j) acc_[i][j] += from_a[i] * from_b[j];
      }
    }
  }

  Acc acc_[kSpan][kSpan] = {};
  T addends_[kFinished] = {};
};

}  // namespace gpuops::kernels
