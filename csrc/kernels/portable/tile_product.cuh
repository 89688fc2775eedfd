// A square tile of a product on ordinary cores, for any dtype and any strides.
#pragma once

#include "core/gemm.h"
#include "core/word.h"
#include "kernels/overlap.h"

namespace gpuops::kernels {

// Threads form a 16 x 16 grid.
constexpr int kTileGrid = 16, kTileThreads = kTileGrid * kTileGrid;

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

// Each thread holds Span x Span sums, in groups of four neighbouring rows and columns.
template <class T, int Span>
class TileProduct {
 public:
  using Sum = SumOf<T>;
  static constexpr int kSide = kTileGrid * Span;

  // Sums a[row + i][k] * b[column + j][k] over k in [begin, end). The whole block must call it.
  template <class A, class B>
  GPUOPS_DEVICE void multiply(const A& a, int64_t row, const B& b, int64_t column, int64_t begin,
                              int64_t end) {
    __shared__ Slice a_slice, b_slice;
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

  // Adds the bias, if it has data, and writes the part of the tile inside rows x columns.
  template <class Stored = T>
  GPUOPS_DEVICE void store(const Matrix& c, const Matrix& bias, int64_t row, int64_t rows,
                           int64_t column, int64_t columns) const {
#pragma unroll
    for (int i = 0; i < Span; ++i) {
#pragma unroll
      for (int j = 0; j < Span; ++j) {
        const int64_t r = row + place(threadIdx.x / kTileGrid, i);
        const int64_t s = column + place(threadIdx.x % kTileGrid, j);
        if (r >= rows || s >= columns) continue;
        *c.at<Stored>(r, s) =
            narrow<Stored>(sums_[i][j] + (bias.data ? widen(*bias.at<T>(r, s)) : Sum{0}));
      }
    }
  }

 private:
  static constexpr int kLoads = 4, kDepth = kLoads * kTileThreads / kSide;

  // Padded, so that stores along K fall in different banks.
  struct alignas(kWidestWord) Slice {
    Sum at[kDepth][kSide + 4];
  };

  struct Spot {
    int line, k;
  };

  // Neighbouring threads load along whichever side is contiguous.
  static GPUOPS_DEVICE Spot spot(int load, bool along_depth) {
    const int i = load * kTileThreads + threadIdx.x;
    return along_depth ? Spot{i / kDepth, i % kDepth} : Spot{i % kSide, i / kSide};
  }

  static GPUOPS_DEVICE int place(int thread, int i) {
    return (i / 4 * kTileGrid + thread) * 4 + i % 4;
  }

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
    for (int k = 0; k < kDepth; ++k) {
      Sum from_a[Span], from_b[Span];
#pragma unroll
      for (int i = 0; i < Span; ++i) {
        from_a[i] = a.at[k][place(threadIdx.x / kTileGrid, i)];
        from_b[i] = b.at[k][place(threadIdx.x % kTileGrid, i)];
      }
#pragma unroll
      for (int i = 0; i < Span; ++i) {
#pragma unroll
        for (int j = 0; j < Span; ++j) sums_[i][j] += from_a[i] * from_b[j];
      }
    }
  }

  Sum sums_[Span][Span] = {};
};

}  // namespace gpuops::kernels
