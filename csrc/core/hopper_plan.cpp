#include "core/hopper_plan.h"

namespace gpuops {
namespace {

// A model of an H100, in clock cycles. It only has to rank the candidates.
constexpr double kProductsPerCycle = 2048;     // of one multiprocessor's tensor cores
constexpr double kSharedBytesPerCycle = 128;   // of one multiprocessor
constexpr double kLoadBytesPerCycle = 48;      // into one multiprocessor
constexpr double kCacheBytesPerCycle = 3600;   // out of the second-level cache, in all
constexpr double kMemoryBytesPerCycle = 1650;  // out of memory, in all
constexpr double kStreamBytesPerCycle = 28;    // out of memory, into one multiprocessor
constexpr double kTileCycles = 500;            // to start and finish a tile
constexpr double kStoreCyclesPerColumn = 5;
constexpr double kReductionCycles = 3500;  // to launch the sum of the splits

// Partial sums stay within this, and so in the second-level cache.
constexpr int64_t kMostPartialBytes = 24 << 20;
constexpr int64_t kFewestStepsPerSplit = 2;

// Below this depth, plain float32 sums are more exact than tensor cores, which round towards zero.
constexpr int64_t kShallowestFloatDepth = 128;
// Splitting float32 operands pays only if each value then serves this many products...
constexpr int64_t kNarrowestFloatSide = 192;
// ...and the whole takes longer than its extra launches.
constexpr double kFewestFloatProducts = 6e8;

double estimate_cycles(const GemmLaunch& gemm, const TensorPlan& plan, const Chip& chip) {
  const auto [rows, columns] = kTileShapes[plan.shape];
  const bool is_float = gemm.number == Number::kFloat32;
  const double planes = is_float ? kFloatPlanes : 1, products = is_float ? 6 : 1;
  const int64_t work = round_up(ceil_div(gemm.m, rows), plan.cluster) * ceil_div(gemm.n, columns) *
                       gemm.batch() * plan.splits;
  const double active = std::min<int64_t>(work, chip.multiprocessors);

  const double line_bytes = kStageDepth * 2, a_lines = std::min<int64_t>(rows, round_up(gemm.m, 8));
  const double loaded = planes * (a_lines + columns) * line_bytes;
  const double fetched = planes * (a_lines + columns / plan.cluster) * line_bytes;
  const double read = products * rows / 64 * (64 + columns) * line_bytes;
  const double step = std::max({products * rows * columns * kStageDepth / kProductsPerCycle,
                                (read + loaded) / kSharedBytesPerCycle, loaded / kLoadBytesPerCycle,
                                fetched * active / kCacheBytesPerCycle});
  const int64_t steps = ceil_div(ceil_div(gemm.k, kStageDepth), plan.splits);
  const double computing = ceil_div(work, chip.multiprocessors) *
                           (steps * step + kTileCycles + columns * kStoreCyclesPerColumn);
  const double streaming = 2.0 * gemm.batch() * gemm.k * (gemm.m + gemm.n) /
                           std::min(kMemoryBytesPerCycle, active * kStreamBytesPerCycle);
  const double partial_bytes = 4.0 * plan.splits * gemm.batch() * gemm.m * gemm.n;
  return std::max(computing, streaming) + computing / 64 +
         (plan.splits > 1 ? kReductionCycles + 2 * partial_bytes / kCacheBytesPerCycle : 0);
}

int most_splits(const GemmLaunch& gemm, int64_t tiles, const Chip& chip) {
  const int64_t steps = ceil_div(gemm.k, kStageDepth);
  const int64_t splits =
      std::min({chip.multiprocessors / tiles, steps / kFewestStepsPerSplit,
                kMostPartialBytes / 4 / gemm.batch() / gemm.m / round_up(gemm.n, 2)});
  // No split may be left without work.
  return splits < 2 ? 1 : static_cast<int>(ceil_div(steps, ceil_div(steps, splits)));
}

}  // namespace

TensorPlan plan_tensor_cores(const GemmLaunch& gemm, bool b_is_deep, const Chip& chip) {
  TensorPlan best{};
  double best_cycles = 0;
  for (int shape = 0; shape < kTileShapeCount; ++shape) {
    const auto [rows, columns] = kTileShapes[shape];
    if (gemm.number == Number::kFloat32 && shape != kFloatTileShape) continue;
    // Along N, b arrives in boxes 64 wide.
    if (!b_is_deep && columns < 64) continue;
    const int64_t down = ceil_div(gemm.m, rows), across = ceil_div(gemm.n, columns) * gemm.batch();
    const bool may_cluster = rows == 128 && columns >= 128 && down > 1;
    for (const int cluster : {1, 2}) {
      if (cluster > 1 && !may_cluster) continue;
      const int64_t tiles = round_up(down, cluster) * across;
      for (const int splits : {1, most_splits(gemm, tiles, chip)}) {
        const int64_t blocks =
            std::min<int64_t>(tiles * splits, chip.multiprocessors / cluster * cluster);
        const TensorPlan plan{shape, cluster, splits, kBandRows / cluster,
                              static_cast<int>(blocks)};
        const double cycles = estimate_cycles(gemm, plan, chip);
        if (best.blocks == 0 || cycles < best_cycles) best = plan, best_cycles = cycles;
      }
    }
  }
  return best;
}

bool has_aligned_rows(const GemmLaunch& gemm, GemmOperand which, const Matrix& matrix) {
  const uint64_t strides =
      matrix.row_stride | gemm.batch_stride[0][which] | gemm.batch_stride[1][which];
  return matrix.column_stride == 1 && matrix.row_stride > 0 &&
         widest_word(address_of(matrix.data) | strides * bytes_of(gemm.number)) == kWidestWord;
}

bool suits_dot_kernel(const GemmLaunch& gemm) {
  // A lane should have at least one vector to load.
  constexpr int64_t kShallowestDotBytes = 32 * kWidestWord;
  // Past this many products per value of b, or in all, tensor cores are quicker for half types.
  constexpr int64_t kMostHalfProducts = 16 << 20;
  const int64_t depth_bytes = gemm.k * bytes_of(gemm.number);
  return gemm.number != Number::kFloat64 && gemm.m <= kMostDotRows && gemm.k < kInt32Bound &&
         depth_bytes >= kShallowestDotBytes && depth_bytes % kWidestWord == 0 &&
         gemm.n * gemm.batch() < kInt32Bound &&
         gemm.k <= 1024 * gemm.n * gemm.batch() + (16 << 10) &&
         has_aligned_rows(gemm, kA, lines_of(gemm, kA)) &&
         has_aligned_rows(gemm, kB, lines_of(gemm, kB)) &&
         (!is_half(gemm.number) || gemm.m == 1 ||
          gemm.m * gemm.n * gemm.k * gemm.batch() <= kMostHalfProducts);
}

bool suits_tensor_cores(const GemmLaunch& gemm) {
  // Coordinates and tile numbers are 32-bit.
  constexpr int64_t kLongestSide = kInt32Bound - 1024;
  const bool fits = std::max({gemm.m, gemm.n, gemm.k}) < kLongestSide &&
                    ceil_div(gemm.m, 64) * ceil_div(gemm.n, 32) * gemm.batch() < kInt32Bound / 2;
  return fits && gemm.k > 0 &&
         (is_half(gemm.number) ||
          (gemm.number == Number::kFloat32 && gemm.k >= kShallowestFloatDepth));
}

bool suits_tensor_cores(const GroupedGemm& job) {
  GemmLaunch one_group = job.gemm;
  if (job.cuts_depth) {
    one_group.k = ceil_div(one_group.k, job.groups.count);
  } else {
    one_group.m += 64 * job.groups.count;
    one_group.batch_size[0] = 1;
  }
  // The threads that gather keep a row's number, and the length of a row in bytes, in 32 bits.
  constexpr int64_t kLongestRow = kInt32Bound / 4;
  const auto fits = [&](GemmOperand which) {
    return std::max(job.rows_of(which).row_stride, job.width_of(which)) < kLongestRow;
  };
  const int64_t stored = job.stored_rows(job.picked);
  return suits_tensor_cores(one_group) && fits(kA) && fits(kB) && stored > 0 &&
         stored < kInt32Bound;
}

int choose_grouped_shape(const GroupedGemm& job) {
  const auto [wide, square, low] = kGroupedShapes;
  const GemmLaunch& gemm = job.gemm;
  if (gemm.number == Number::kFloat32) return kFloatTileShape;
  // Groups this short are bound by reading their weights, which a longer ring of stages does best.
  constexpr int64_t kShortGroup = 32;
  if (job.cuts_depth ? gemm.m <= 64 : gemm.m <= kShortGroup * job.groups.count) return low;
  // Wide tiles do a fifth more in the same time, unless they leave that many more columns empty.
  return 5 * round_up(gemm.n, 256) <= 6 * round_up(gemm.n, 128) ? wide : square;
}

bool beats_cublas(const GemmLaunch& gemm, bool allows_tf32) {
  if (gemm.number == Number::kFloat32) {
    return !allows_tf32 && std::min(gemm.m, gemm.n) >= kNarrowestFloatSide &&
           double(gemm.m) * gemm.n * gemm.k * gemm.batch() >= kFewestFloatProducts;
  }
  return true;
}

}  // namespace gpuops
