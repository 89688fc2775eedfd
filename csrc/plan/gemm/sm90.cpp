#include "plan/gemm/sm90.h"

#include "plan/gemm/sm90_timing.h"

namespace gpuops {
namespace {

constexpr int64_t kFewestStepsPerSplit = 2;
// A cluster takes longer to start and to end than sharing saves in fewer steps.
constexpr int64_t kFewestClusterSteps = 20;
// Past this many tiles a multiprocessor, two blocks on each only get in one another's way.
constexpr int64_t kMostPairedWaves = 12;

// Below this depth, plain float32 sums are more exact than tensor cores, which round towards zero.
constexpr int64_t kShallowestFloatDepth = 128;

// As many splits as `blocks` blocks have room for.
int count_splits(const GemmLaunch& gemm, int64_t tiles, int64_t blocks) {
  const int64_t steps = ceil_div(gemm.k, kStageDepth);
  const int64_t splits = most_splits(gemm, std::min(blocks / tiles, steps / kFewestStepsPerSplit));
  // No split may be left without work.
  return splits < 2 ? 1 : static_cast<int>(ceil_div(steps, ceil_div(steps, splits)));
}

// Padding can make a narrow row several times as long.
bool padding_fits_workspace(const GroupedGemm& job) {
  const GemmLaunch& gemm = job.gemm;
  const int bytes = bytes_of(gemm.number),
            copied_bytes = is_half(gemm.number) ? 2 : 2 * kFloatPlanes;
  double spare = 8e6;
  for (const GemmOperand which : {kA, kB}) {
    if (which == kB && !job.cuts_depth) continue;
    const int64_t width = job.width_of(which);
    spare += double(job.stored_rows(which)) *
             (2 * bytes * width - copied_bytes * round_up(width, kPaddedRowUnit));
  }
  return spare >= 0;
}

// Calls visit(plan) for each way to use one tile shape.
template <class Visit>
void for_each_plan(const GemmLaunch& gemm, int shape, const Chip& chip, Visit&& visit) {
  const TileShape tile = kTileShapes[shape];
  const int64_t down = ceil_div(gemm.m, tile.rows),
                across = ceil_div(gemm.n, tile.columns) * gemm.batch();
  const int64_t whole = chip.multiprocessors, tiles = down * across;
  const auto offer = [&](int cluster, int splits) {
    const int64_t work = round_up(down, cluster) * across * splits;
    const int64_t room = whole * (work <= kMostPairedWaves * whole ? blocks_at_once(tile) : 1);
    visit(TensorPlan{shape, cluster, splits, kBandRows / cluster,
                     static_cast<int>(std::min(work, room / cluster * cluster))});
  };
  offer(1, 1);
  if (down > 1 && ceil_div(tiles, whole) * ceil_div(gemm.k, kStageDepth) >= kFewestClusterSteps)
    offer(2, 1);
  for (int64_t blocks = whole / 2; blocks <= whole * blocks_at_once(tile) && blocks > 0;
       blocks *= 2) {
    if (const int splits = count_splits(gemm, tiles, blocks); splits > 1) offer(1, splits);
  }
}

}  // namespace

TensorPlan plan_tensor_cores(const GemmLaunch& gemm, bool b_is_deep, const Chip& chip) {
  TensorPlan best{};
  double best_time = 0;
  for (int shape = 0; shape < kTileShapeCount; ++shape) {
    if (gemm.number == Number::kFloat32 && shape != kFloatTileShape) continue;
    // Along N, b arrives in boxes 64 wide.
    if (!b_is_deep && kTileShapes[shape].columns < 64) continue;
    for_each_plan(gemm, shape, chip, [&](const TensorPlan& plan) {
      const double time = estimate_time(gemm, plan, chip);
      if (best.blocks == 0 || time < best_time) best = plan, best_time = time;
    });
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
  // A block that loads less than this spends most of its time starting, which adds up over many.
  constexpr int64_t kShallowBytes = 2048, kMostShallowColumns = 4096;
  const int64_t depth_bytes = gemm.k * bytes_of(gemm.number);
  if (depth_bytes < kShallowBytes && gemm.n * gemm.batch() > kMostShallowColumns) return false;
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
  // Padding an operand with both sides this short would more than double it.
  const bool is_mostly_padding = gemm.k < 4 && std::min(gemm.m, gemm.n) < 4;
  return fits && gemm.k > 0 && !is_mostly_padding &&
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
         stored < kInt32Bound && padding_fits_workspace(job);
}

bool gains_from_gathering_first(const GroupedGemm& job) {
  constexpr int64_t kFewestUses = 1536;
  const GemmOperand other = job.picked == kA ? kB : kA;
  const int64_t uses = job.width_of(other);
  // The last two conditions keep the copy within the workspace that matmul allows itself.
  return job.cuts_depth && job.picker.has_index() && is_half(job.gemm.number) &&
         uses >= kFewestUses && 2 * job.width_of(job.picked) <= 3 * uses &&
         has_aligned_rows(job.gemm, kA, job.rows_of(other));
}

int choose_grouped_shape(const GroupedGemm& job) {
  const auto [wide, square, low] = kGroupedShapes;
  const GemmLaunch& gemm = job.gemm;
  if (gemm.number == Number::kFloat32) return kFloatTileShape;
  // Groups this short are bound by reading their weights, and want low tiles.
  constexpr int64_t kShortGroup = 32;
  if (job.cuts_depth ? gemm.m <= 64 : gemm.m <= kShortGroup * job.groups.count) return low;
  // So do too few wide tiles to fill the chip.
  constexpr int64_t kFewestWideTiles = 66;
  if (!job.cuts_depth &&
      std::max(job.groups.count, gemm.m / 128) * ceil_div(gemm.n, 256) < kFewestWideTiles)
    return low;
  // Wide tiles do a fifth more in the same time, unless they leave that many more columns empty.
  return 5 * round_up(gemm.n, 256) <= 6 * round_up(gemm.n, 128) ? wide : square;
}

}  // namespace gpuops
