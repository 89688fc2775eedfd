// What Hopper's kernel for quantised weights needs around it.
#include <random>

#include "gpu/gemm/cuda/operands.h"
#include "gpu/gemm/groups.h"
#include "gpu/quantized.h"
#include "kernels/gemm/sm90/launch.h"
#include "ops/diagnostics.h"

namespace gpuops::gpu::sm90 {
namespace {

kernels::sm90::HandoverSpace handover_space(const PackedTiling& tiling, Preparation& preparation) {
  if (!tiling.sharing_blocks) return {};
  note_kernel("stream_k");
  static const uint64_t raised = [] {
    std::random_device entropy;
    return std::uniform_int_distribution<uint64_t>(1)(entropy);
  }();
  const int64_t rows = tiling.sharing_blocks * kSm90Tiles[tiling.tile].shape.rows;
  const int64_t sum_bytes = rows * tiling.tokens * sizeof(float), warps = rows / 16;
  char* const sums = preparation.allocate(sum_bytes + warps * sizeof(uint64_t));
  return {sums, reinterpret_cast<uint64_t*>(sums + sum_bytes), raised};
}

}  // namespace

void multiply_packed(const GroupedGemm& job, const PackedMatrices& weights, const Fusion& fusion,
                     const PackedTiling& tiling, const Queue& queue) {
  const GemmLaunch& gemm = job.gemm;
  const GroupSchedule schedule(job, {tiling.tokens}, queue, fusion);
  Preparation preparation(gemm.dtypes[kA], queue);
  GroupedGemm prepared = job;
  if (job.is_dense()) prepared.groups.ends.bound = gemm.m;
  if (job.picker.has_index()) preparation.gather(prepared);
  const kernels::sm90::PackedLaunch launch{
      gemm,        fusion,           preparation.rows(prepared, kA),      weights,
      tiling,      schedule.table(), handover_space(tiling, preparation), queue.chip,
      queue.stream};
  note_kernel("sm90_packed");
  note_kernel(kSm90Tiles[tiling.tile].name);
  (gemm.dtypes[kA] == DType::kFloat16 ? kernels::sm90::multiply_packed<Float16>
                                      : kernels::sm90::multiply_packed<BFloat16>)(launch);
}

}  // namespace gpuops::gpu::sm90
