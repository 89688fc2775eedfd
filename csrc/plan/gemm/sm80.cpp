#include "plan/gemm/sm80.h"

namespace gpuops {
namespace {

constexpr int64_t kMinStepsPerSplit = 8;
// With a shorter K, the epilogue counts. Two square tiles share an SM, and hide one another's.
constexpr int64_t kMinWideK = 1024;

int64_t count_tiles(int64_t m, int64_t n, int tile) {
  const TileShape shape = kSm80Tiles[tile].shape;
  return ceil_div(m, shape.rows) * ceil_div(n, shape.columns);
}

// For `count` products of that size.
int choose_tile(int64_t m, int64_t n, int64_t k, int64_t count, const Chip& chip) {
  if (m <= 64 || count * count_tiles(m, n, kSm80Square) < chip.sm_count) return kSm80Low;
  // Wide tiles load a quarter less, which is lost if they leave SMs or columns empty.
  const bool fills = count * count_tiles(m, n, kSm80Wide) >= 4 * chip.sm_count &&
                     15 * round_up(n, 256) <= 16 * round_up(n, 128);
  return fills && k >= kMinWideK ? kSm80Wide : kSm80Square;
}

bool is_forced(const Chip& chip) {
  return chip.forced.kernel == GemmKernel::kTensorCores &&
         size_t(chip.forced.tiling.tile) < std::size(kSm80Tiles);
}

}  // namespace

bool suits_sm80(const GemmLaunch& gemm) {
  // A step along K is a number of bytes in 32 bits, in an operand or in its padded copy.
  const int64_t step = std::max(
      {gemm.matrix[kA].column_stride, gemm.matrix[kB].row_stride, gemm.m + 64, gemm.n + 64});
  return is_half(gemm.dtypes[kA]) && step < kInt32Bound;
}

Sm80Plan make_sm80_plan(const GemmLaunch& gemm, int tile, int64_t splits) {
  const int64_t steps = ceil_div(gemm.k, kSm80StepK);
  const int64_t each =
      ceil_div(steps, max_splits(gemm, std::min(splits, steps / kMinStepsPerSplit)));
  return {tile, static_cast<int>(ceil_div(steps, each)), each * kSm80StepK};
}

Sm80Plan plan_sm80(const GemmLaunch& gemm, const Chip& chip) {
  if (is_forced(chip))
    return make_sm80_plan(gemm, chip.forced.tiling.tile, chip.forced.tiling.splits);
  const int tile = choose_tile(gemm.m, gemm.n, gemm.k, gemm.batch(), chip);
  return make_sm80_plan(gemm, tile,
                        2 * chip.sm_count / (gemm.batch() * count_tiles(gemm.m, gemm.n, tile)));
}

int choose_sm80_tile(const GroupedGemm& job, const Chip& chip) {
  if (is_forced(chip)) return chip.forced.tiling.tile;
  const GemmLaunch& gemm = job.gemm;
  const int64_t groups = job.groups.count, mean = job.groups.rows() / groups;
  if (!job.groups_along_k) return choose_tile(mean, gemm.n, gemm.k, groups, chip);
  // Long groups are cut into parts when tiles are few.
  return choose_tile(gemm.m, gemm.n, mean, groups + job.groups.rows() / kMinWideK / 2, chip);
}

}  // namespace gpuops
