#include "gpu/gemm/families.h"

#include "ops/diagnostics.h"

namespace gpuops::gpu {

const GemmKernels& kernels_of(const Chip& chip) {
  switch (chip.family) {
    case GemmFamily::kSm90:
      if constexpr (kernels::kHasSm90) return kSm90Kernels;
    case GemmFamily::kSm80:
      if constexpr (kernels::kHasCudaTwins) return kSm80Kernels;
    case GemmFamily::kSimt:
      break;
  }
  return kSimtKernels;
}

void run(const Gemm& gemm, const Queue& queue) {
  for_each_gemm_launch(
      gemm, [&](const GemmLaunch& launch) { kernels_of(queue.chip).multiply(launch, queue); });
}

void run(const GroupedGemm& job, const Queue& queue) {
  TORCH_CHECK(job.groups.rows() + job.groups.count < kMaxGroupedRows,
              "gpuops::", job.groups.ends.op.text,
              ": a GPU takes under 2^30 rows and groups together, but this call has ",
              job.groups.rows(), " and ", job.groups.count);
  (job.has_products() ? kernels_of(queue.chip) : kSimtKernels).multiply_groups(job, queue);
}

bool run_fused(const Gemm& gemm, const Fusion& fusion, const Queue& queue) {
  const auto multiply = kernels_of(queue.chip).multiply_fused;
  bool has_run = false;
  if (multiply && gemm.batch.empty()) {
    for_each_gemm_launch(
        gemm, [&](const GemmLaunch& launch) { has_run = multiply(launch, fusion, queue); });
  }
  return has_run;
}

bool run_fused(const GroupedGemm& job, const Fusion& fusion, const Queue& queue) {
  const auto multiply = kernels_of(queue.chip).multiply_groups_fused;
  return multiply && job.has_products() && job.groups.rows() + job.groups.count < kMaxGroupedRows &&
         multiply(job, fusion, queue);
}

void run(const ActivationJob& job, const Queue& queue) {
  note_kernel("activation");
  kernels::activate(job, queue.stream);
}

void run(const ActivationGradientJob& job, const Queue& queue) {
  note_kernel("activation_gradient");
  kernels::differentiate_activation(job, queue.stream);
}

}  // namespace gpuops::gpu
