// The Hopper kernels as host code sees them.
#pragma once

#include "kernels/launch.h"
#include "plan/gemm/sm90.h"
#include "plan/loss/head_product.h"
#include "plan/quantized/product.h"

namespace gpuops::kernels::sm90 {

template <class Visit>
auto with_tensor_core_type(DType dtype, Visit&& visit) {
  return with_type<Float16, BFloat16, float>(dtype, visit);
}

// Calls visit() with `tile` as a constant. Only the tiles that list Use are built.
template <uint32_t Use, int Tile = 0, class Visit>
void with_tile(int tile, Visit&& visit) {
  if constexpr (Tile == kSm90TileCount) {
    throw std::logic_error("gpuops: a kernel was given a tile that it is not built for");
  } else {
    if constexpr (kSm90Tiles[Tile].uses & Use) {
      if (tile == Tile) return visit(std::integral_constant<int, Tile>{});
    }
    with_tile<Use, Tile + 1>(tile, visit);
  }
}

struct DenseLaunch {
  const GemmLaunch& gemm;
  const Fusion& fusion;
  Operand a, b;
  const Sm90Plan& plan;
  char* partials;  // null without stored splits
  // float32: set if some sum overflowed the parts, and was written as NaN.
  uint32_t* needs_repair;
  const Chip& chip;
  Stream stream;
};

void multiply_plain(const DenseLaunch& launch);
// In these two, a is K-major.
void multiply_fused(const DenseLaunch& launch);
void multiply_swapped(const DenseLaunch& launch);

void multiply_head(const DenseLaunch& launch, const HeadProduct& product);

// An operand that is cut into groups has contiguous rows.
struct GroupedLaunch {
  const GroupedGemm& job;
  Fusion fusion;
  Operand a, b;
  int tile;
  GroupTable table;
  uint32_t* needs_repair;
  Chip chip;
  Stream stream;
};

void multiply_group_rows(const GroupedLaunch& launch);
void multiply_group_rows_fused(const GroupedLaunch& launch);
void sum_group_outer_products(const GroupedLaunch& launch);

// Where blocks that share tiles leave their sums. Clearing the flags would take a launch, so they
// start as whatever the memory held. `raised` is a random word, which no launch leaves behind.
struct HandoverSpace {
  char* sums;
  uint64_t* flags;
  uint64_t raised;
};

// A dense product has no table. The rows of a are contiguous, and are not picked.
struct PackedLaunch {
  const GemmLaunch& gemm;
  const Fusion& fusion;
  Operand a;
  const PackedMatrices& weights;
  PackedTiling tiling;
  GroupTable table;
  HandoverSpace handover;
  const Chip& chip;
  Stream stream;
};

template <class T>
void multiply_packed(const PackedLaunch& launch);

void multiply_gemv(const GemmLaunch& gemm, const Chip& chip, Stream stream);

void clear_flag(uint32_t* flag, Stream stream);

// Writes each float32 value of `source`, given as [lines, K], as three bfloat16 parts.
void split_bf16x3(const Matrix& source, const int64_t (&batch_stride)[kBatchAxes],
                  const Operand& parts, Stream stream);

}  // namespace gpuops::kernels::sm90
