#include "gpu/quantized.h"

#include "gpu/gemm/groups.h"
#include "ops/diagnostics.h"

namespace gpuops::gpu {
namespace {

// The skinny kernel shares out K, so an invariant product goes the way that many rows go.
bool takes_skinny(DType dtype, bool is_invariant, const Matrix& rows, const PackedFactor& b,
                  const Chip& chip) {
  return chip.family != GemmFamily::kSimt && is_half(dtype) && !is_invariant &&
         suits_skinny(rows, b);
}

void multiply_skinny(const GroupedGemm& job, const GroupTable& table, const PackedFactor& b,
                     int row_tiles, const Queue& queue) {
  if constexpr (kernels::kHasCudaTwins) {
    note_kernel("sm80_packed");
    kernels::multiply_packed(job, table, b.packed, row_tiles, queue.stream);
  }
}

}  // namespace

bool reads_packed(const Gemm& gemm, const PackedFactor& b, const Chip& chip) {
  return gemm.batch.empty() && gemm.m <= kMaxSkinnyRows &&
         takes_skinny(gemm.dtypes[kA], gemm.is_invariant, gemm.a, b, chip);
}

bool reads_packed(const GroupedGemm& job, const PackedFactor& b, const Chip& chip) {
  const GemmLaunch& gemm = job.gemm;
  return job.has_products() && gemm.m <= kMaxSkinnyRows * job.groups.count &&
         gemm.m + job.groups.count < kMaxGroupedRows &&
         takes_skinny(gemm.dtypes[kA], gemm.is_invariant, gemm.matrix[kA], b, chip);
}

void run_packed(const Gemm& gemm, const PackedFactor& b, const Queue& queue) {
  for_each_gemm_launch(gemm, [&](const GemmLaunch& launch) {
    multiply_skinny({launch}, {}, b, skinny_row_tiles(gemm.m, 1), queue);
  });
}

void run_packed(const GroupedGemm& job, const PackedFactor& b, const Queue& queue) {
  const int row_tiles = skinny_row_tiles(job.gemm.m, job.groups.count);
  const GroupSchedule schedule(job, {row_tiles * kSkinnyTileRows}, queue);
  multiply_skinny(job, schedule.table(), b, row_tiles, queue);
}

void run(const DequantizeJob& job, const Queue& queue) {
  note_kernel("dequantize");
  kernels::dequantize(job, queue.stream);
}

}  // namespace gpuops::gpu
