#include "plan/gemm/sm90.h"

#include "plan/gemm/sm90_timing.h"

namespace gpuops {
namespace {

constexpr int64_t kMinStepsPerSplit = 2;
// A cluster takes longer to start and to end than sharing saves in fewer steps.
constexpr int64_t kMinClusterSteps = 20;
// Past this many tiles an SM, two blocks on each only get in one another's way.
constexpr int64_t kMaxPairedWaves = 12;

}  // namespace

int64_t count_tiles(const GemmLaunch& gemm, TileShape tile, int cluster) {
  return round_up(ceil_div(gemm.m, tile.rows), cluster) * ceil_div(gemm.n, tile.columns) *
         gemm.batch();
}

Sm90Plan make_sm90_plan(const GemmLaunch& gemm, int shape, int cluster, int64_t splits,
                        const Chip& chip) {
  const TileShape tile = kTileShapes[shape];
  const int64_t steps = ceil_div(gemm.k, kBlockK);
  splits = max_splits(gemm, std::min(splits, steps / kMinStepsPerSplit));
  splits = ceil_div(steps, ceil_div(steps, splits));  // so that none is left without work
  const int64_t work = count_tiles(gemm, tile, cluster) * splits;
  const int64_t room =
      chip.sm_count * (work <= kMaxPairedWaves * chip.sm_count ? blocks_at_once(tile) : 1);
  return {shape, cluster, static_cast<int>(splits), larger(raster_swizzle(chip) / cluster, 1),
          static_cast<int>(std::min(work, room / cluster * cluster))};
}

bool shape_takes(int shape, const GemmLaunch& gemm, bool b_is_k_major) {
  // An N-major b arrives in boxes 64 wide.
  return (is_half(gemm.dtypes[kA]) || shape == kFloatTileShape) &&
         (b_is_k_major || kTileShapes[shape].columns >= 64);
}

std::vector<Sm90Plan> sm90_candidates(const GemmLaunch& gemm, bool b_is_k_major, const Chip& chip) {
  std::vector<Sm90Plan> plans;
  for (int shape = 0; shape < kTileShapeCount; ++shape) {
    if (!shape_takes(shape, gemm, b_is_k_major)) continue;
    const TileShape tile = kTileShapes[shape];
    const int64_t tiles = count_tiles(gemm, tile);
    const int64_t steps = ceil_div(tiles, chip.sm_count) * ceil_div(gemm.k, kBlockK);
    plans.push_back(make_sm90_plan(gemm, shape, 1, 1, chip));
    if (gemm.m > tile.rows && steps >= kMinClusterSteps)
      plans.push_back(make_sm90_plan(gemm, shape, 2, 1, chip));
    for (int halves = 1; halves <= 2 * blocks_at_once(tile); halves *= 2) {
      const Sm90Plan plan =
          make_sm90_plan(gemm, shape, 1, chip.sm_count * halves / 2 / tiles, chip);
      if (plan.splits > 1) plans.push_back(plan);
    }
  }
  return plans;
}

Sm90Plan plan_sm90(const GemmLaunch& gemm, bool b_is_k_major, const Chip& chip) {
  Sm90Plan best{};
  double best_time = 0;
  for (const Sm90Plan& plan : sm90_candidates(gemm, b_is_k_major, chip)) {
    const double time = estimate_time(gemm, plan, chip);
    if (best.blocks == 0 || time < best_time) best = plan, best_time = time;
  }
  return best;
}

bool suits_gemv(const GemmLaunch& gemm) {
  // A lane should have at least one vector to load.
  constexpr int64_t kMinGemvBytes = 32 * kWidestWord;
  // Past this many products per value of b, or in all, tensor cores are quicker for half types.
  constexpr int64_t kMaxHalfProducts = 16 << 20;
  // A block that loads less than this spends most of its time starting, which adds up over many.
  constexpr int64_t kShortKBytes = 2048, kMaxShortKColumns = 4096;
  const int64_t k_bytes = gemm.k * bytes_of(gemm.dtypes[kA]);
  if (k_bytes < kShortKBytes && gemm.n * gemm.batch() > kMaxShortKColumns) return false;
  return gemm.dtypes[kA] != DType::kFloat64 && gemm.m <= kMaxGemvRows && gemm.k < kInt32Bound &&
         k_bytes >= kMinGemvBytes && k_bytes % kWidestWord == 0 &&
         gemm.n * gemm.batch() < kInt32Bound &&
         gemm.k <= 1024 * gemm.n * gemm.batch() + (16 << 10) &&
         has_aligned_rows(gemm, kA, lines_of(gemm, kA)) &&
         has_aligned_rows(gemm, kB, lines_of(gemm, kB)) &&
         (!is_half(gemm.dtypes[kA]) || gemm.m == 1 ||
          gemm.m * gemm.n * gemm.k * gemm.batch() <= kMaxHalfProducts);
}

bool gains_from_gathering_first(const GroupedGemm& job) {
  constexpr int64_t kMinUses = 2048;
  const GemmOperand other = job.picked == kA ? kB : kA;
  const int64_t uses = job.width_of(other);
  // The last two conditions keep the copy within the workspace that matmul allows itself.
  return job.groups_along_k && job.picker.has_index() && is_half(job.gemm.dtypes[kA]) &&
         uses >= kMinUses && 2 * job.width_of(job.picked) <= 3 * uses &&
         has_aligned_rows(job.gemm, kA, job.rows_of(other));
}

bool streams_weights(const GroupedGemm& job) {
  return !job.groups_along_k && job.gemm.m <= kTileShapes[kLowShape].rows * job.groups.count;
}

int choose_grouped_shape(const GroupedGemm& job, const Chip& chip) {
  const auto [wide, square, low] = kGroupedShapes;
  const GemmLaunch& gemm = job.gemm;
  if (gemm.dtypes[kA] == DType::kFloat32) return kFloatTileShape;
  // Groups this short are bound by reading their weights, and want low tiles.
  constexpr int64_t kShortGroup = 32;
  if (job.groups_along_k ? gemm.m <= 64 : gemm.m <= kShortGroup * job.groups.count) return low;
  // So do too few wide tiles to fill half the chip.
  if (!job.groups_along_k &&
      std::max(job.groups.count, gemm.m / 128) * ceil_div(gemm.n, 256) < chip.sm_count / 2)
    return low;
  // Wide tiles do a fifth more in the same time, unless they leave that many more columns empty.
  return 5 * round_up(gemm.n, 256) <= 6 * round_up(gemm.n, 128) ? wide : square;
}

bool has_fused_shape(int shape, const Fusion& fusion, bool is_grouped) {
  // Each half of a gated tile must be whole boxes.
  if (shape == kWidePingPongShape) return !is_grouped && !fusion.activation.is_gated;
  // Two blocks to an SM leave too few registers for the backward epilogue.
  if (shape == kLowShape) return !fusion.is_backward();
  return shape == kWideShape || shape == kSquarePingPongShape;
}

Sm90Plan plan_fused(const GemmLaunch& gemm, const Fusion& fusion, const Chip& chip) {
  // Time for each accumulator, against a wide tile's, and what its epilogue adds in steps of K.
  struct Option {
    int shape;
    double cost, epilogue_steps;
  };
  const double activation_steps = fusion.activation.function == ActivationFunction::kRelu ? 1.5
                                  : fusion.activation.is_gated                            ? 2.5
                                                                                          : 5;
  const Option options[] = {{kWideShape, 1, activation_steps},
                            {kWidePingPongShape, 1.05, 0},
                            {kSquarePingPongShape, 1.12, 0},
                            {kLowShape, 1.6, 0}};
  const int64_t steps = ceil_div(gemm.k, kBlockK);
  Sm90Plan best{};
  double best_time = 0;
  for (const auto& [shape, cost, epilogue_steps] : options) {
    if (!has_fused_shape(shape, fusion, false)) continue;
    const TileShape tile = kTileShapes[shape];
    const int64_t waves = ceil_div(count_tiles(gemm, tile), chip.sm_count);
    // The last tile's epilogue is never hidden.
    const double time =
        tile.rows * tile.columns *
        (waves * (steps * cost + epilogue_steps) + activation_steps - epilogue_steps);
    const bool shares = tile.rows > 64 &&
                        ceil_div(gemm.m, tile.rows) % 2 * 16 <= gemm.m / tile.rows &&
                        gemm.m > tile.rows && waves * steps >= kMinClusterSteps;
    if (best.blocks == 0 || time < best_time)
      best = make_sm90_plan(gemm, shape, shares ? 2 : 1, 1, chip), best_time = time;
  }
  return best;
}

int choose_fused_shape(const GroupedGemm& job, const Fusion& fusion, const Chip& chip) {
  const int plain = choose_grouped_shape(job, chip);
  // Where wide tiles fit, they beat ping-pong ones even with their epilogue in the open.
  return has_fused_shape(plain, fusion, true) ? plain : kSquarePingPongShape;
}

}  // namespace gpuops
