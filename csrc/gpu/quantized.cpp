#include "gpu/quantized.h"

#include "gpu/gemm/groups.h"
#include "ops/diagnostics.h"

namespace gpuops::gpu {
namespace {

PackedOffer offer_of(const PackedPlan& plan) {
  return plan.kernel == PackedKernel::kTiles    ? PackedOffer::kFused
         : plan.kernel == PackedKernel::kSkinny ? PackedOffer::kUnfused
                                                : PackedOffer::kNone;
}

void multiply_packed(const GroupedGemm& job, const PackedFactor& b, const Fusion& fusion,
                     const PackedPlan& plan, const Queue& queue) {
  if constexpr (kernels::kHasSm90) {
    if (plan.kernel == PackedKernel::kTiles)
      return sm90::multiply_packed(job, b.packed, fusion, plan.tiling, queue);
  }
  if constexpr (kernels::kHasCudaTwins) {
    note_kernel("sm80_packed");
    const GroupSchedule schedule(job, {plan.skinny.rows()}, queue);
    kernels::multiply_packed(job, schedule.table(), b.packed, plan.skinny, queue.stream);
  }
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
  multiply_packed({launch}, b, fusion, plan_packed(launch, b, queue.chip), queue);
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
