#include "gpu/gemm/families.h"

#include "ops/diagnostics.h"
#include "plan/gemm/tensor_cores.h"

namespace gpuops::gpu {
namespace {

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

}  // namespace

Offer offer(const Gemm& gemm, const Fusion& fusion, at::Device device) {
  Offer found{};
  if (gemm.batch.size() <= kBatchAxes) {
    const Chip chip = chip_within_cap(device);
    for_each_gemm_launch(gemm, [&](const GemmLaunch& launch) {
      found = kernels_of(chip).offer(launch, gemm.batch.empty() ? fusion : Fusion{}, chip);
    });
  }
  found.beats_library |= !vendor::library_is_preferred(gemm.dtypes[kA], device);
  return found;
}

Offer offer(const GroupedGemm& job, const Fusion& fusion, at::Device device) {
  const DType dtype = job.gemm.dtypes[kA];
  const Chip chip = chip_within_cap(device);
  // 10.x has tensor-core instructions of its own, which we lack. ATen's other route pads the
  // groups, which pays only where it brings tensor cores.
  const bool loses = (chip.generation == 10 && suits_grouped_mm(job, chip)) ||
                     (is_half(dtype) && chip.family == GemmFamily::kSimt &&
                      vendor::library_is_preferred(dtype, device));
  return {!fusion.activation.is_none() && kernels_of(chip).fuses_groups(job, fusion, chip), !loses};
}

void run_fused(const Gemm& gemm, const Fusion& fusion, const Queue& queue) {
  for_each_gemm_launch(gemm, [&](const GemmLaunch& launch) {
    kernels_of(queue.chip).multiply(launch, fusion, queue);
  });
}

void run_fused(const GroupedGemm& job, const Fusion& fusion, const Queue& queue) {
  TORCH_CHECK(job.groups.rows() + job.groups.count < kMaxGroupedRows,
              "gpuops::", job.groups.ends.op.text,
              ": a GPU takes under 2^30 rows and groups together, but this call has ",
              job.groups.rows(), " and ", job.groups.count);
  (job.has_products() ? kernels_of(queue.chip) : kSimtKernels).multiply_groups(job, fusion, queue);
}

void run(const Gemm& gemm, const Queue& queue) { run_fused(gemm, {}, queue); }

void run(const GroupedGemm& job, const Queue& queue) { run_fused(job, {}, queue); }

void run(const ActivationJob& job, const Queue& queue) {
  note_kernel("activation");
  kernels::activate(job, queue.stream);
}

void run(const ActivationGradientJob& job, const Queue& queue) {
  note_kernel("activation_gradient");
  kernels::differentiate_activation(job, queue.stream);
}

}  // namespace gpuops::gpu
