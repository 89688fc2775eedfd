#include "plan/gemm/grouped_launch.h"

#include "plan/gemm/simt.h"

namespace gpuops {
namespace {

// With this many pieces of work each, SMs finish at about the same time.
constexpr int64_t kWorkPerSm = 8;
// Writing and reading the partial sums of a shorter part would take longer than summing it.
constexpr int64_t kMinPart = 512;
constexpr int64_t kMaxPartialBytes = 48 << 20;
constexpr int64_t kPartUnit = 64;

}  // namespace

SpareRows spare_rows_of(const GroupedGemm& job, const Fusion& fusion) {
  if (job.groups_along_k || fusion.is_backward()) return {};
  const GemmLaunch& gemm = job.gemm;
  const int64_t bytes = bytes_of(gemm.dtypes[kC]);
  const int64_t pitch = gemm.matrix[kC].data ? gemm.matrix[kC].row_stride : 0;
  return {{{gemm.matrix[kC].data, pitch * bytes},
           {fusion.preactivation, fusion.preactivation ? gemm.n * bytes : 0}}};
}

GroupPlan plan_groups(const GroupedGemm& job, TileShape tile, const Chip& chip) {
  const GemmLaunch& gemm = job.gemm;
  const int64_t rows = job.groups.rows(), groups = job.groups.count;
  if (!job.groups_along_k) return {tile.rows, std::min(rows, rows / tile.rows + groups), 0};

  const int64_t tiles = ceil_div(gemm.m, tile.rows) * ceil_div(gemm.n, tile.columns);
  const int64_t slot_bytes =
      gemm.m * partial_pitch(gemm.n) * bytes_of(accumulator_of(gemm.dtypes[kA]));
  const int64_t cuts = tiles == 0 ? 0
                                  : std::min(kWorkPerSm * chip.sm_count / tiles,
                                             kMaxPartialBytes / (2 * slot_bytes));
  const int64_t part_rows = round_up(std::max(ceil_div(rows, cuts + 1), kMinPart), kPartUnit);
  const int64_t extra_parts = rows > 0 ? (rows - 1) / part_rows : 0;
  return {part_rows, groups + extra_parts, 2 * extra_parts * slot_bytes};
}

int simt_tile_side(const GroupedGemm& job) {
  // Large tiles halve the loads per product.
  const int64_t tiles_m =
      job.groups_along_k ? job.gemm.m : job.gemm.m / larger(job.groups.count, 1) / 4;
  return std::min(tiles_m, job.gemm.n) > 64 ? largest_tile_side(bytes_of(job.gemm.dtypes[kA])) : 64;
}

}  // namespace gpuops
