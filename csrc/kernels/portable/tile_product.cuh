// A square tile of a product on ordinary cores, for any dtype and any strides.
#pragma once

#include "core/gemm.h"
#include "core/word.h"
#include "kernels/overlap.h"

namespace gpuops::kernels {

constexpr int kTileThreads = 256;

// Blocks loop over tiles beyond this many per multiprocessor, so a launch that `only_if` turns off
// ends quickly.
constexpr int kTileBlocksPerMultiprocessor = 8;

// An operand as [lines, depth]: rows of a, or columns of b. Outside them it reads as zero.
template <class T>
struct StridedLines {
  Matrix matrix;
  int64_t lines;

  GPUOPS_DEVICE bool is_contiguous_in_depth() const { return matrix.column_stride == 1; }

  GPUOPS_DEVICE T load(int64_t line, int64_t k) const {
    return line < lines ? *matrix.at<T>(line, k) : T{};
  }
};

// Threads form a square grid, and each holds kSpan x kSpan sums, in groups of four neighbouring
// rows and columns. A small tile needs a small grid, so several copies of the grid share out K.
template <class T, int Side>
class TileProduct {
 public:
  using Sum = SumOf<T>;

  // Sums a[row + i][k] * b[column + j][k] over k in [begin, end). The whole block must call it.
  template <class A, class B>
  GPUOPS_DEVICE void multiply(const A& a, int64_t row, const B& b, int64_t column, int64_t begin,
                              int64_t end) {
    Slice &a_slice = memory().slices[0], &b_slice = memory().slices[1];
    T next_a[kLoads], next_b[kLoads];
    fetch(next_a, a, row, begin, end);
    fetch(next_b, b, column, begin, end);
    for (int64_t k = begin; k < end; k += kDepth) {
      stage(a_slice, next_a, a.is_contiguous_in_depth());
      stage(b_slice, next_b, b.is_contiguous_in_depth());
      __syncthreads();
      fetch(next_a, a, row, k + kDepth, end);
      fetch(next_b, b, column, k + kDepth, end);
      accumulate(a_slice, b_slice);
      __syncthreads();
    }
  }

  // Adds the bias, if it has data, and writes the part of the tile inside rows x columns. The whole
  // block must call it.
  template <class Stored = T>
  GPUOPS_DEVICE void store(const Matrix& c, const Matrix& bias, int64_t row, int64_t rows,
                           int64_t column, int64_t columns) const {
    const auto write = [&](int i, int j, Sum sum) {
      const int64_t r = row + i, s = column + j;
      if (r >= rows || s >= columns) return;
      *c.at<Stored>(r, s) = narrow<Stored>(sum + (bias.data ? widen(*bias.at<T>(r, s)) : Sum{0}));
    };
    if constexpr (kCopies > 1) {
      add_copies(write);
    } else {
#pragma unroll
      for (int i = 0; i < kSpan; ++i) {
#pragma unroll
        for (int j = 0; j < kSpan; ++j)
          write(place(grid_row(), i), place(grid_column(), j), sums_[i][j]);
      }
    }
  }

 private:
  static constexpr int kSpan = Side > 64 ? 8 : 4, kGrid = Side / kSpan;
  static constexpr int kCopies = kTileThreads / (kGrid * kGrid);
  // Small tiles wait on memory, so they load as much at once as shared memory holds.
  static constexpr int kLoads = kCopies > 1 && sizeof(Sum) == 4 ? 8 : 4, kDepth = kLoads *
                                                                                  kTileThreads
                                                                                  / Side;
  // Rows of each thread's sums that the copies exchange at once.
  static constexpr int kExchanged = kWidestWord / sizeof(Sum);

  // Padded, so that stores along K fall in different banks.
  struct alignas(kWidestWord) Slice {
    Sum at[kDepth][Side + 4];
  };

  union Memory {
    Slice slices[2];
    Sum exchange[kCopies][kCopies > 1 ? kExchanged * kGrid * Side : 1];
  };

  static GPUOPS_DEVICE Memory& memory() {
    __shared__ Memory shared;
    return shared;
  }

  static GPUOPS_DEVICE int grid_column() { return threadIdx.x % kGrid; }
  static GPUOPS_DEVICE int grid_row() { return threadIdx.x / kGrid % kGrid; }
  static GPUOPS_DEVICE int copy() { return kCopies > 1 ? threadIdx.x / (kGrid * kGrid) : 0; }

  // Calls write(row, column, sum) with the copies' sums, added in order.
  template <class Write>
  GPUOPS_DEVICE void add_copies(Write write) const {
    auto& exchange = memory().exchange;
#pragma unroll
    for (int first = 0; first < kSpan; first += kExchanged) {
#pragma unroll
      for (int s = 0; s < kExchanged * kSpan; ++s) {
        exchange[copy()][(s / kSpan * kGrid + grid_row()) * Side +
                         place(grid_column(), s % kSpan)] = sums_[first + s / kSpan][s % kSpan];
      }
      __syncthreads();
      for (int at = threadIdx.x; at < kExchanged * kGrid * Side; at += kTileThreads) {
        Sum sum = 0;
#pragma unroll
        for (int other = 0; other < kCopies; ++other) sum += exchange[other][at];
        write(place(at / Side % kGrid, first + at / Side / kGrid), at % Side, sum);
      }
      __syncthreads();
    }
  }

  struct Spot {
    int line, k;
  };

  // Neighbouring threads load along whichever side is contiguous.
  static GPUOPS_DEVICE Spot spot(int load, bool along_depth) {
    const int i = load * kTileThreads + threadIdx.x;
    return along_depth ? Spot{i / kDepth, i % kDepth} : Spot{i % Side, i / Side};
  }

  static GPUOPS_DEVICE int place(int thread, int i) { return (i / 4 * kGrid + thread) * 4 + i % 4; }

  template <class Lines>
  static GPUOPS_DEVICE void fetch(T (&values)[kLoads], const Lines& lines, int64_t first, int64_t k,
                                  int64_t end) {
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      const Spot s = spot(load, lines.is_contiguous_in_depth());
      values[load] = k + s.k < end ? lines.load(first + s.line, k + s.k) : T{};
    }
  }

  static GPUOPS_DEVICE void stage(Slice& slice, const T (&values)[kLoads], bool along_depth) {
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      const Spot s = spot(load, along_depth);
      slice.at[s.k][s.line] = widen(values[load]);
    }
  }

  GPUOPS_DEVICE void accumulate(const Slice& a, const Slice& b) {
#pragma unroll
    for (int first = 0; first < kDepth; first += kCopies) {
      const int k = first + copy();
      Sum from_a[kSpan], from_b[kSpan];
#pragma unroll
      for (int i = 0; i < kSpan; ++i) {
        from_a[i] = a.at[k][place(grid_row(), i)];
        from_b[i] = b.at[k][place(grid_column(), i)];
      }
#pragma unroll
      for (int i = 0; i < kSpan; ++i) {
#pragma unroll
        for (int j = 0; j < kSpan; ++j) sums_[i][j] += from_a[i] * from_b[j];
      }
    }
  }

  Sum sums_[kSpan][kSpan] = {};
};

}  // namespace gpuops::kernels
