// What the families of tensor-core kernels ask of a product.
#pragma once

#include <optional>

#include "plan/chip.h"
#include "plan/gemm/grouped.h"

namespace gpuops {

// An operand that is copied gets rows of a multiple of this many values.
constexpr int kPaddedRowUnit = 8;

// float32 is multiplied as three bfloat16 parts that add up to it.
constexpr int kBf16x3Parts = 3;

// Half-type values, as [lines, K], that TMA or cp.async can read: the address and every stride
// are multiples of 16 bytes. Strides are in elements, and 0 along a batch axis that shares them.
struct Operand {
  char* data;
  int64_t lines, k;
  bool is_k_major;  // contiguous along K, else along the lines
  int64_t pitch;
  int64_t part_stride;  // 0 with one part
  int64_t batch_size[kBatchAxes], batch_stride[kBatchAxes];
};

// An operand as [lines, K]: the rows of a, or the columns of b.
inline Matrix lines_of(const GemmLaunch& gemm, GemmOperand which) {
  return which == kB ? gemm.matrix[kB].transposed() : gemm.matrix[which];
}

// Whether the rows of `matrix`, which is operand `which`, are contiguous and 16-byte aligned.
bool has_aligned_rows(const GemmLaunch& gemm, GemmOperand which, const Matrix& matrix);

// How the kernels will read operand kA or kB, which may be through a copy.
bool is_read_k_major(const GemmLaunch& gemm, GemmOperand which);

// Whether c has a half type, and rows that are whole aligned vectors.
bool has_vector_result(const GemmLaunch& gemm);

// Whether the bias, if there is one, is the same for each row, and can be read in pairs.
bool has_row_bias(const GemmLaunch& gemm);

bool suits_tensor_cores(const GemmLaunch& gemm);
bool suits_tensor_cores(const GroupedGemm& job);

// float32 weights are all split first, idle groups' too. A few rows would not repay that.
bool repays_bf16x3_split(const GroupedGemm& job);

// A large float32 product is made a slab at a time, which bounds the memory for its parts.
struct Slabs {
  int64_t GemmLaunch::* side;  // that is cut
  int64_t length;

  // The operand that every slab reads whole.
  std::optional<GemmOperand> shared() const;
  // Along K, a slab's bias is the sums of those before it. Tiles may overlap, so it cannot add in
  // place: slabs take turns at c and at `spare`, which has room for c's values.
  GemmLaunch at(const GemmLaunch& gemm, int64_t first, char* spare) const;
};

std::optional<Slabs> plan_slabs(const GemmLaunch& gemm, const Chip& chip);

// Whether the kernels can fuse this, for a product that suits them.
bool suits_fusion(const GemmLaunch& gemm, const Fusion& fusion);

// Whether ATen's _grouped_mm takes the product, without waiting for the device.
bool suits_grouped_mm(const GroupedGemm& job, const Chip& chip);

// The power of two that makes a wave of 128 x 256 tiles nearest to a square.
constexpr int raster_swizzle(const Chip& chip) { return 1 << ceil_log2(2 * chip.sm_count) / 2; }

}  // namespace gpuops
