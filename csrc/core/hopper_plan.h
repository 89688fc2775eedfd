// Which Hopper kernel multiplies, and how. A pure function of the shapes: nothing is tuned at run
// time, so the same call always gives the same bits.
#pragma once

#include "core/chip.h"
#include "core/gemm_launch.h"

namespace gpuops {

// One stage of the pipeline covers this much of K: 128 bytes, the span of the swizzle.
constexpr int kStageDepth = 64;

// float32 is multiplied as three bfloat16 parts that add up to it.
constexpr int kFloatPlanes = 3;

struct TileShape {
  int rows, columns;
};

constexpr TileShape kTileShapes[] = {{128, 256}, {128, 192}, {128, 128}, {128, 64},
                                     {64, 128},  {64, 64},   {64, 32}};
constexpr int kTileShapeCount = sizeof(kTileShapes) / sizeof(TileShape);
// float32 keeps two sets of sums, which leaves registers for no wider a tile than this one.
constexpr int kFloatTileShape = 2;

struct TensorPlan {
  int shape;    // in kTileShapes
  int cluster;  // blocks, stacked along M, that share their loads of b
  int splits;   // parts of K, summed afterwards in a fixed order
  int band;     // tile rows that one wave of blocks covers, to reuse the second-level cache
  int blocks;
};

// `b_is_deep`: whether b, as the kernel will read it, is contiguous along K.
TensorPlan plan_tensor_cores(const GemmLaunch& gemm, bool b_is_deep, const Chip& chip);

// An operand as [lines, K]: the rows of a, or the columns of b.
inline Matrix lines_of(const GemmLaunch& gemm, GemmOperand which) {
  return which == kB ? gemm.matrix[kB].transposed() : gemm.matrix[which];
}

// Whether the rows of `matrix`, which is operand `which`, are contiguous and 16-byte aligned.
bool has_aligned_rows(const GemmLaunch& gemm, GemmOperand which, const Matrix& matrix);

constexpr int kMostDotRows = 8;

// Whether to take dot products on ordinary cores: a few rows, with both operands deep and aligned.
bool suits_dot_kernel(const GemmLaunch& gemm);

bool suits_tensor_cores(const GemmLaunch& gemm);

// Whether our kernels are at least level with cuBLAS on products of this class.
bool beats_cublas(const GemmLaunch& gemm, bool allows_tf32);

}  // namespace gpuops
