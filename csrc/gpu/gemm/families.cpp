#include "gpu/gemm/families.h"

namespace gpuops::gpu {

const GemmKernels& kernels_of(const Chip& chip) {
  switch (chip.family) {
    case GemmFamily::kSm90:
      if constexpr (kernels::kHasSm90) return kSm90Kernels;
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
  TORCH_CHECK(job.groups.rows() + job.groups.count < kMostGroupedRows,
              "gpuops::", job.groups.ends.op.text,
              ": a GPU takes under 2^30 rows and groups together, but this call has ",
              job.groups.rows(), " and ", job.groups.count);
  (job.has_products() ? kernels_of(queue.chip) : kSimtKernels).multiply_groups(job, queue);
}

}  // namespace gpuops::gpu
