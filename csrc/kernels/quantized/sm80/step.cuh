// A skinny product's step for quantised weights. A lane loads one vector of each of its columns,
// whose values share a scale, and widens it in registers.
#pragma once

#include "kernels/gemm/sm80/skinny_steps.cuh"
#include "kernels/quantized/sm80/pairs.cuh"
#include "plan/quantized/skinny.h"

namespace gpuops::kernels::sm80 {

// `Shape` is in kSkinnyShapes. A part is a tile of weights.
template <class T, class Codec, int Shape>
struct PackedStep : KMajorLayout<kSkinnyShapes[Shape].tiles> {
  using Weights = PackedWeights;
  static constexpr int kLaneK = kWidestWord * 8 / Codec::kBits, kRowVectors = kLaneK / 8;
  static constexpr int kStepK = 4 * kLaneK, kRowTiles = kSkinnyShapes[Shape].row_tiles;
  static constexpr int kParts = kSkinnyShapes[Shape].tiles;
  static constexpr int kWarps = kSkinnyShapes[Shape].warps, kBlocksAtOnce = 1;
  static constexpr bool kTakesFewerWarps = true;
  static_assert(kScaleUnit % kLaneK == 0);
  Word16 held[kParts][2];
  uint32_t scales[kParts][2];
  Word16 x[kRowTiles][kRowVectors];
  bool exists;

  // Of a lane's k, in the first row of the weight.
  struct Place {
    const char *values, *scales;
  };

  // Addresses are worked out for each load, since pointers would cost the registers of many warps.
  struct Columns {
    const Weights& stack;
    const Strip strip;
    const char *const values, *const scales;

    GPUOPS_DEVICE Columns(const Weights& weights, int64_t matrix, const Strip& strip)
        : stack(weights),
          strip(strip),
          values(weights.packed.values_of(matrix, 0)),
          scales(weights.scales_of(matrix, 0)) {}

    // Past the end of K a lane takes the last vector again, and multiply() scales it by zero.
    GPUOPS_DEVICE Place locate(Stretch stretch) const {
      const uint32_t k = smaller(stretch.k + lane() % 4 * kLaneK, stretch.end_k - kLaneK);
      return {opaque(values + k / (8 / Codec::kBits)), opaque(scales + stack.scale_offset(k))};
    }
  };

  GPUOPS_DEVICE void load(const Columns& from, const Place& place, int part) {
    const PackedMatrices& packed = from.stack.packed;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t column = this->own_column(from.strip, 2 * part + i);
      const uint32_t block = Codec::kBits == 4 ? column : column >> from.stack.block_row_bits;
      held[part][i] =
          load_streaming(place.values + uint64_t{column} * uint32_t(packed.value_strides[1]), true);
      scales[part][i] =
          load_scale(Codec::scale_type(packed),
                     place.scales + uint64_t{block} * uint32_t(packed.scale_strides[1]));
    }
  }

  GPUOPS_DEVICE void load_rows(const T* const (&rows)[kRowTiles], Stretch stretch) {
    const int own_k = stretch.k + lane() % 4 * kLaneK;
    exists = own_k < stretch.end_k;
#pragma unroll
    for (int i = 0; i < kRowTiles * kRowVectors; ++i) {
      const T* const row = rows[i / kRowVectors];
      x[i / kRowVectors][i % kRowVectors] =
          row && exists ? reinterpret_cast<const Word16*>(row + own_k)[i % kRowVectors] : Word16{};
    }
  }

  GPUOPS_DEVICE void multiply(const Columns& from, int part,
                              float (&acc)[kParts * kRowTiles][4]) const {
    uint32_t factors[2];
#pragma unroll
    for (int i = 0; i < 2; ++i)
      factors[i] = exists ? Codec::factor_of(from.stack.packed, scales[part][i]) : 0;
#pragma unroll
    for (int pair = 0; pair < kLaneK / 2; pair += 2) {
      uint32_t weights[4];
#pragma unroll
      for (int j = 0; j < 4; ++j)
        weights[j] = Codec::widen_pair(held[part][j % 2], pair + j / 2, factors[j % 2]);
#pragma unroll
      for (int tile = 0; tile < kRowTiles; ++tile) {
        const uint32_t* const pairs = x[tile][pair / 4].at + pair % 4;
        mma<T>(acc[kParts * tile + part], weights, pairs[0], pairs[1]);
      }
    }
  }
};

}  // namespace gpuops::kernels::sm80
