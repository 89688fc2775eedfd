// One warp's step along K in a skinny product, for each way that plain weights lie. Weights go
// from memory straight into the registers of mma.sync, as its 16-row side, and rows are its
// 8-column side. Which k a lane holds changes only the rounding, as long as weights and rows agree.
//
// A step has kWeightTiles x kRowTiles accumulators. Its weights come in kParts parts, each of which
// is loaded again as soon as it has been multiplied. An SM holds kBlocksAtOnce blocks of kWarps
// warps. If kTakesFewerWarps, a block may be smaller.
#pragma once

#include "kernels/gemm/sm80/ptx.cuh"
#include "plan/gemm/skinny.h"

namespace gpuops::kernels::sm80 {

// A block's columns of the result: two sides of Step::kSide.
struct Strip {
  int32_t first[2], end[2];

  static GPUOPS_DEVICE Strip of_neighbours(int number, int side, int n) {
    return {{2 * number * side, (2 * number + 1) * side}, {n, n}};
  }

  // Gates, and their values from the second half of a row.
  static GPUOPS_DEVICE Strip of_halves(int number, int side, int n) {
    return {{number * side, n / 2 + number * side}, {n / 2, n}};
  }
};

// Where a step starts, and where K ends for it.
struct Stretch {
  int k, end_k;
};

// A stack of plain weights [k, n].
struct PlainWeights {
  Matrix first;
  int64_t stride;
};

// Among four neighbouring lanes, word j of lane i changes places with word i of lane j.
GPUOPS_DEVICE void transpose_in_quad(Word16& words) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int bit = 1 + i / 2, low = i % 2 * (3 - bit);
    const bool is_high = lane() & bit;
    const uint32_t taken = __shfl_xor_sync(~0u, is_high ? words.at[low] : words.at[low + bit], bit);
    if (is_high) words.at[low] = taken;
    if (!is_high) words.at[low + bit] = taken;
  }
}

// Where weights are contiguous in K, a lane holds two columns of each tile, eight apart.
template <int Tiles>
struct KMajorLayout {
  static constexpr int kSide = 8 * Tiles, kWeightTiles = Tiles;

  // In the strip, of acc[tile][i].
  static GPUOPS_DEVICE int column_of(int tile, int i) { return 16 * tile + i / 2 * 8 + lane() / 4; }

  // Past the edge it takes the edge again, whose sums are not stored.
  static GPUOPS_DEVICE int own_column(const Strip& strip, int i) {
    return smaller(strip.first[i / Tiles] + i % Tiles * 8 + lane() / 4, strip.end[i / Tiles] - 1);
  }
};

template <class T>
struct KMajorStep : KMajorLayout<2> {
  using Weights = PlainWeights;
  static constexpr int kStepK = 64, kWarps = 4, kBlocksAtOnce = 6, kRowTiles = 1, kParts = 1;
  static constexpr bool kTakesFewerWarps = false;
  Word16 held[4][2];  // [column][second 32 of K]
  Word16 x[2];

  struct Columns {
    const char* at[4];

    GPUOPS_DEVICE Columns(const Weights& weights, int64_t matrix, const Strip& strip) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int64_t first =
            matrix * weights.stride + own_column(strip, i) * weights.first.column_stride;
        at[i] = opaque(weights.first.data + first * sizeof(T));
      }
    }

    GPUOPS_DEVICE Stretch locate(Stretch stretch) const { return stretch; }
  };

  GPUOPS_DEVICE void load(const Columns& from, Stretch stretch, int) {
    const auto [k, end_k] = stretch;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int own_k = k + lane() % 4 * 8, second = i % 2 * 32;
      held[i / 2][i % 2] = load_streaming(
          reinterpret_cast<const T*>(from.at[i / 2]) + own_k + second, own_k + second < end_k);
    }
  }

  GPUOPS_DEVICE void load_rows(const T* const (&rows)[1], Stretch stretch) {
    const auto [k, end_k] = stretch;
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const int own_k = k + second * 32 + lane() % 4 * 8;
      x[second] =
          rows[0] && own_k < end_k ? *reinterpret_cast<const Word16*>(rows[0] + own_k) : Word16{};
    }
  }

  // Gives each mma.sync sixteen neighbouring k.
  GPUOPS_DEVICE void put_in_order() {
#pragma unroll
    for (int i = 0; i < 8; ++i) transpose_in_quad(held[i / 2][i % 2]);
    transpose_in_quad(x[0]), transpose_in_quad(x[1]);
  }

  GPUOPS_DEVICE void multiply(const Columns&, int, float (&acc)[2][4]) const {
#pragma unroll
    for (int second = 0; second < 2; ++second) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t* lower = held[i % 2 * 2][second].at + i / 2 * 2;
        const uint32_t* upper = held[i % 2 * 2 + 1][second].at + i / 2 * 2;
        mma<T>(acc[i % 2], {lower[0], upper[0], lower[1], upper[1]}, x[second].at[i / 2 * 2],
               x[second].at[i / 2 * 2 + 1]);
      }
    }
  }
};

template <class T>
struct NMajorStep {
  using Weights = PlainWeights;
  static constexpr int kSide = 64, kWeightTiles = 8;
  static constexpr int kStepK = 16, kWarps = 8, kBlocksAtOnce = 2, kRowTiles = 1, kParts = 1;
  static constexpr bool kTakesFewerWarps = false;
  Word16 held[2][4];  // [side][k]
  uint32_t x[2];

  // Eight of each side. Past the edge it takes the last eight again.
  struct Columns {
    const T* at[2];
    int64_t pitch;

    GPUOPS_DEVICE Columns(const Weights& weights, int64_t matrix, const Strip& strip)
        : pitch(weights.first.row_stride) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        at[i] = weights.first.at<T>(0, 0) + matrix * weights.stride +
                smaller(strip.first[i] + lane() / 4 * 8, strip.end[i] - 8);
      }
    }

    GPUOPS_DEVICE Stretch locate(Stretch stretch) const { return stretch; }
  };

  GPUOPS_DEVICE void load(const Columns& from, Stretch stretch, int) {
    const auto [k, end_k] = stretch;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int own_k = k + i % 4 / 2 * 8 + lane() % 4 * 2 + i % 2;
      held[i / 4][i % 4] = load_streaming(from.at[i / 4] + own_k * from.pitch, own_k < end_k);
    }
  }

  GPUOPS_DEVICE void load_rows(const T* const (&rows)[1], Stretch stretch) {
    const auto [k, end_k] = stretch;
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const int own_k = k + second * 8 + lane() % 4 * 2;
      x[second] =
          rows[0] && own_k < end_k ? *reinterpret_cast<const uint32_t*>(rows[0] + own_k) : 0;
    }
  }

  GPUOPS_DEVICE void put_in_order() {}

  GPUOPS_DEVICE void multiply(const Columns&, int, float (&acc)[8][4]) const {
    constexpr uint32_t kLowHalves = 0x5410, kHighHalves = 0x7632;
#pragma unroll
    for (int tile = 0; tile < kWeightTiles; ++tile) {
      const auto pair = [&](int first_k, uint32_t halves) {
        const Word16* side = held[tile / 4];
        return __byte_perm(side[first_k].at[tile % 4], side[first_k + 1].at[tile % 4], halves);
      };
      mma<T>(acc[tile],
             {pair(0, kLowHalves), pair(0, kHighHalves), pair(2, kLowHalves), pair(2, kHighHalves)},
             x[0], x[1]);
    }
  }

  static GPUOPS_DEVICE int column_of(int tile, int i) {
    return tile / 4 * kSide + lane() / 4 * 8 + tile % 4 * 2 + i / 2;
  }
};

}  // namespace gpuops::kernels::sm80
