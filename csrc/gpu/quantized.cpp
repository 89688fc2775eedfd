#include "gpu/quantized.h"

#include "gpu/gemm/groups.h"
#include "ops/diagnostics.h"

namespace gpuops::gpu {
namespace {

PackedOffer offer_of(const PackedPlan& plan) {
  const bool fuses =
      plan.kernel == PackedKernel::kTiles && plan.tiling.splits == 1 && !plan.first_rows;
  return fuses                                ? PackedOffer::kFused
         : plan.kernel == PackedKernel::kNone ? PackedOffer::kNone
                                              : PackedOffer::kUnfused;
}

void multiply_packed(const GroupedGemm& job, const PackedFactor& b, const Fusion& fusion,
                     const PackedPlan& plan, const Queue& queue) {
  if constexpr (kernels::kHasSm90) {
    if (plan.kernel == PackedKernel::kTiles)
      return sm90::multiply_packed(job, b.packed, fusion, plan.tiling, queue);
  }
  if constexpr (kernels::kHasCudaTwins) {
    note_kernel("sm80_packed");
    const SkinnyPlan blocks =
        plan_skinny(job.gemm.m, larger(job.groups.count, 1), b.packed, queue.chip);
    const GroupSchedule schedule(job, {blocks.rows()}, queue);
    kernels::multiply_packed(job, schedule.table(), b.packed, blocks, queue.stream);
  }
}

// The product with so many rows of the weight. `first` starts a block of scales.
void multiply_rows(GemmLaunch gemm, PackedFactor b, int64_t first, int64_t count,
                   const PackedTiling& tiling, const Queue& queue) {
  for (const GemmOperand which : {kBias, kC}) {
    Matrix& matrix = gemm.matrix[which];
    if (matrix.data) matrix.data += first * matrix.column_stride * bytes_of(gemm.dtypes[which]);
  }
  b.packed.values = b.packed.values_of(0, first), b.packed.scales = b.packed.scales_of(0, first);
  gemm.n = b.packed.rows = count;
  multiply_packed({gemm}, b, {}, {PackedKernel::kTiles, tiling}, queue);
}

}  // namespace

PackedOffer offer(const Gemm& gemm, const PackedFactor& b, const Chip& chip) {
  return gemm.batch.empty() ? offer_of(plan_packed(launch_of(gemm), b, chip)) : PackedOffer::kNone;
}

PackedOffer offer(const GroupedGemm& job, const PackedFactor& b, const Chip& chip) {
  return offer_of(plan_packed(job, b, chip));
}

void run_packed(const Gemm& gemm, const PackedFactor& b, const Fusion& fusion, const Queue& queue) {
  const GemmLaunch launch = launch_of(gemm);
  const PackedPlan plan = plan_packed(launch, b, queue.chip);
  if (!plan.first_rows) return multiply_packed({launch}, b, fusion, plan, queue);
  multiply_rows(launch, b, 0, plan.first_rows, plan.tiling, queue);
  multiply_rows(launch, b, plan.first_rows, launch.n - plan.first_rows, plan.rest, queue);
}

void run_packed(const GroupedGemm& job, const PackedFactor& b, const Fusion& fusion,
                const Queue& queue) {
  multiply_packed(job, b, fusion, plan_packed(job, b, queue.chip), queue);
}

void run(const DequantizeJob& job, const Queue& queue) {
  note_kernel("dequantize");
  kernels::dequantize(job, queue.stream);
}

}  // namespace gpuops::gpu
