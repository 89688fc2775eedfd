// A skinny product's step for quantised weights. A lane loads one vector of each of its columns,
// whose values share a scale, and widens it in registers.
#pragma once

#include "kernels/gemm/sm80/skinny_steps.cuh"
#include "kernels/quantized/sm80/pairs.cuh"

namespace gpuops::kernels::sm80 {

template <class T, class Codec, int RowTiles>
struct PackedStep : KMajorLayout {
  using Weights = PackedWeights;
  static constexpr int kLaneK = kWidestWord * 8 / Codec::kBits, kRowVectors = kLaneK / 8;
  static constexpr int kStepK = 4 * kLaneK, kRowTiles = RowTiles;
  // The most rows take 64 registers a step, which an SM has for only twelve warps.
  static constexpr int kWarps = RowTiles * kRowVectors > 8 ? 4 : RowTiles == 1 ? 16 : 8;
  static constexpr int kBlocksAtOnce = kWarps == 4 ? 3 : 16 / kWarps, kFewestWarps = 4;
  // A second step loads while the first is widened, where the rows leave it the registers.
  static constexpr int kDepth = RowTiles == 1 ? 2 : 1;
  static_assert(kScaleUnit % kLaneK == 0);
  Word16 held[4];
  uint32_t scales[4];
  Word16 x[RowTiles][kRowVectors];

  struct Columns {
    const Weights& stack;
    const char *values[4], *scales[4];

    GPUOPS_DEVICE Columns(const Weights& weights, int64_t matrix, const Strip& strip)
        : stack(weights) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int column = own_column(strip, i);
        values[i] = opaque(weights.packed.values_of(matrix, column));
        scales[i] = opaque(weights.scales_of(matrix, column));
      }
    }
  };

  GPUOPS_DEVICE void load(const Columns& from, int k, int end_k) {
    const int own_k = k + lane() % 4 * kLaneK;
    const uint32_t byte = uint32_t(own_k) / (8 / Codec::kBits);
    const uint32_t scale_offset = from.stack.scale_offset(own_k);
    const ScaleType type = Codec::scale_type(from.stack.packed);
#pragma unroll
    for (int i = 0; i < 4; ++i) held[i] = load_streaming(from.values[i] + byte, own_k < end_k);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      scales[i] = own_k < end_k ? load_scale(type, from.scales[i] + scale_offset) : 0;
  }

  GPUOPS_DEVICE void load_rows(const T* const (&rows)[RowTiles], int k, int end_k) {
    const int own_k = k + lane() % 4 * kLaneK;
#pragma unroll
    for (int i = 0; i < RowTiles * kRowVectors; ++i) {
      const T* const row = rows[i / kRowVectors];
      x[i / kRowVectors][i % kRowVectors] =
          row && own_k < end_k ? reinterpret_cast<const Word16*>(row + own_k)[i % kRowVectors]
                               : Word16{};
    }
  }

  GPUOPS_DEVICE void multiply(const Columns& from, float (&acc)[2 * RowTiles][4]) const {
    uint32_t factors[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) factors[i] = Codec::factor_of(from.stack.packed, scales[i]);
#pragma unroll
    for (int i = 0; i < kLaneK / 2; ++i) {
      const int side = i % 2, pair = i - side;
      uint32_t weights[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int column = 2 * side + j % 2;
        weights[j] = Codec::widen_pair(held[column], pair + j / 2, factors[column]);
      }
#pragma unroll
      for (int tile = 0; tile < RowTiles; ++tile) {
        const uint32_t* const pairs = x[tile][pair / 4].at + pair % 4;
        mma<T>(acc[2 * tile + side], weights, pairs[0], pairs[1]);
      }
    }
  }
};

}  // namespace gpuops::kernels::sm80
