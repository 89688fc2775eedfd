// A skinny product's step for quantised weights. A lane loads one vector of each of its columns,
// whose values share a scale, and widens it in registers.
#pragma once

#include "kernels/gemm/sm80/skinny_steps.cuh"
#include "kernels/quantized/sm80/pairs.cuh"

namespace gpuops::kernels::sm80 {

// A stack of matrices [n, k].
struct PackedWeights {
  PackedMatrices packed;
  FastDivider block_rows, block_columns;

  static PackedWeights of(const PackedMatrices& packed) {
    return {packed, FastDivider::of(packed.block_rows), FastDivider::of(packed.block_columns)};
  }
};

template <class T, Format F, bool ScalesInPairs, int RowTiles>
struct PackedStep : KMajorLayout {
  using Weights = PackedWeights;
  static constexpr int kLaneK = kWidestWord * 8 / kBitsOf<F>, kRowVectors = kLaneK / 8;
  static constexpr int kStepK = 4 * kLaneK, kRowTiles = RowTiles;
  // The most rows take 64 registers a step, which an SM has for only twelve warps.
  static constexpr int kWarps = RowTiles * kRowVectors > 8 ? 4 : 8,
                       kBlocksAtOnce = kWarps == 4 ? 3 : 2;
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
      const PackedMatrices& packed = weights.packed;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int column = own_column(strip, i);
        values[i] = opaque(packed.values_of(matrix, column));
        scales[i] = opaque(packed.scales_of(matrix, 0) +
                           weights.block_rows.divide(column) * packed.scale_strides[1]);
      }
    }

    GPUOPS_DEVICE ScaleType scale_type() const {
      return F == Format::kMxfp4 ? ScaleType::kE8m0
             : ScalesInPairs     ? kScaleTypeOf<T>
                                 : stack.packed.scale_type;
    }
  };

  GPUOPS_DEVICE void load(const Columns& from, int k, int end_k) {
    const int own_k = k + lane() % 4 * kLaneK;
    const uint32_t byte = uint32_t(own_k) / (8 / kBitsOf<F>);
    const int64_t scale_offset =
        from.stack.block_columns.divide(own_k) * from.stack.packed.scale_strides[2];
#pragma unroll
    for (int i = 0; i < 4; ++i) held[i] = load_streaming(from.values[i] + byte, own_k < end_k);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      scales[i] = own_k < end_k ? load_scale(from.scale_type(), from.scales[i] + scale_offset) : 0;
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
    float factors[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) factors[i] = widen_scale(from.scale_type(), scales[i]);
#pragma unroll
    for (int i = 0; i < kLaneK / 2; ++i) {
      const int side = i % 2, pair = i - side;
      uint32_t weights[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int column = 2 * side + j % 2;
        weights[j] = widen_pair<T, F, ScalesInPairs>(held[column], pair + j / 2, factors[column]);
      }
#pragma unroll
      for (int tile = 0; tile < RowTiles; ++tile) {
        const uint32_t* const pairs = x[tile][pair / 4].at + pair % 4;
        mma<T>(acc[2 * tile + side], weights, pairs[0], pairs[1]);
      }
    }
  }
};

// Calls visit(step), with a step of the type that suits the weights.
template <class T, int RowTiles, class Visit>
void with_packed_step(const PackedMatrices& packed, Visit&& visit) {
  if (packed.format == Format::kFp8) return visit(PackedStep<T, Format::kFp8, false, RowTiles>{});
  if (packed.format == Format::kMxfp4)
    return visit(PackedStep<T, Format::kMxfp4, std::is_same_v<T, BFloat16>, RowTiles>{});
  packed.scale_type == kScaleTypeOf<T> ? visit(PackedStep<T, Format::kInt4, true, RowTiles>{})
                                       : visit(PackedStep<T, Format::kInt4, false, RowTiles>{});
}

}  // namespace gpuops::kernels::sm80
