#include "plan/gemm/sm90.h"

#include <cmath>
#include <utility>

#include "plan/gemm/sm90_timing.h"

namespace gpuops {
namespace {

constexpr int64_t kMinStepsPerSplit = 2;
// Past this many tiles an SM, two blocks on each only get in one another's way.
constexpr int64_t kMaxPairedWaves = 12;
constexpr int kMaxCluster = 8;
constexpr int kLowRows = 64;
// As {rows, columns}.
constexpr std::pair<int, int> kClusters[] = {{1, 1}, {2, 1}, {1, 2}, {2, 2},
                                             {4, 1}, {1, 4}, {4, 2}, {2, 4}};
constexpr int kSplitsInCluster[] = {2, 3, 4, 8};

// Lists and judges the ways to cut one dense product.
class Planner {
 public:
  Planner(const GemmLaunch& gemm, Activation activation, const Chip& chip)
      : gemm_(gemm),
        activation_(activation),
        chip_(chip),
        timing_(gemm, activation, chip),
        a_is_k_major_(is_read_k_major(gemm, kA)),
        b_is_k_major_(is_read_k_major(gemm, kB)),
        steps_(ceil_div(gemm.k, kBlockK)) {}

  bool takes(int tile, bool is_swapped) const {
    const Sm90Tile& kind = kSm90Tiles[tile];
    if (!(kind.uses & use(is_swapped))) return false;
    // Each half of a gated tile is loaded, and unless swapped stored, in whole boxes.
    const int gated_side = is_swapped ? kind.shape.rows : kind.shape.columns;
    if (activation_.is_gated && gated_side % 128 != 0 && !(is_swapped && b_is_k_major_))
      return false;
    if (is_swapped && !activation_.is_none() && !kind.stages_sums()) return false;
    if (is_swapped) return a_is_k_major_ && has_vector_result(gemm_) && has_row_bias(gemm_);
    return activation_.is_none() ? kind.writes_any_result() || has_vector_result(gemm_)
                                 : a_is_k_major_;
  }

  // The nearest plan that can run. No columns means all.
  Sm90Plan complete(Tiling tiling) const {
    const Sm90Tile& kind = kSm90Tiles[tiling.tile];
    const int unit = unit_of(tiling);
    const int64_t wanted = tiling.columns > 0 ? tiling.columns : kind.shape.columns;
    tiling.columns = std::min<int64_t>(round_up(std::min(wanted, length_across(tiling)), unit),
                                       kind.shape.columns);
    Sm90Plan plan{tiling};
    plan.splits = splits_of(tiling);
    if (plan.cluster() > kMaxCluster) plan.cluster_rows = plan.cluster_columns = 1;
    plan.tiles_m = round_up(ceil_div(length_down(plan), plan.rows()), plan.cluster_rows);
    plan.tiles_n = round_up(ceil_div(length_across(plan), plan.columns), plan.cluster_columns);
    const int64_t work = plan.tiles_m * plan.tiles_n * gemm_.batch() * plan.splits;
    const bool pairs = plan.cluster() <= 2 && work <= kMaxPairedWaves * chip_.sm_count;
    const int64_t room =
        blocks_in_wave(plan.cluster(), chip_) * (pairs ? kind.blocks_at_once() : 1);
    // Blocks that sum their splits together each have one tile.
    plan.blocks = plan.cluster() > plan.sharers() ? work : std::min(work, room);
    plan.swizzle = larger(raster_swizzle(chip_) / plan.cluster_rows, 1);
    plan.time = timing_.of(plan);
    return plan;
  }

  std::vector<Sm90Plan> candidates() const {
    std::vector<Sm90Plan> plans;
    for (int tile = 0; tile < kSm90TileCount; ++tile) {
      for (const bool is_swapped : {false, true}) {
        if (!takes(tile, is_swapped)) continue;
        for (const auto& [rows, columns] : kClusters) {
          Tiling tiling{tile, 1, 0, is_swapped, rows, columns};
          add_widths(tiling, plans);
          if (!is_swapped && rows <= 2 && columns <= 2) add_stored_splits(tiling, plans);
          for (const int splits : kSplitsInCluster) {
            tiling.splits = splits;
            if (is_swapped && splits * rows * columns <= kMaxCluster && splits_of(tiling) == splits)
              add_widths(tiling, plans);
          }
        }
      }
    }
    return plans;
  }

 private:
  uint32_t use(bool is_swapped) const {
    if (!is_half(gemm_.dtypes[kA])) return is_swapped ? 0 : kFloat32Use;
    return is_swapped ? kSwappedUse : activation_.is_none() ? kPlainUse : kFusedUse;
  }

  int unit_of(const Tiling& tiling) const {
    return use(tiling.is_swapped) & (kPlainUse | kSwappedUse)
               ? width_unit(tiling.is_swapped)
               : kSm90Tiles[tiling.tile].shape.columns;
  }

  int64_t length_down(const Tiling& tiling) const { return tiling.is_swapped ? gemm_.n : gemm_.m; }
  int64_t length_across(const Tiling& tiling) const {
    return tiling.is_swapped ? gemm_.m : gemm_.n;
  }

  int splits_of(const Tiling& tiling) const {
    if (tiling.is_swapped ? !kSm90Tiles[tiling.tile].stages_sums() : !activation_.is_none())
      return 1;
    const int64_t wanted = std::min<int64_t>(tiling.splits, steps_ / kMinStepsPerSplit);
    const int64_t splits =
        max_splits(gemm_, tiling.is_swapped ? smaller(wanted, kMaxCluster) : wanted);
    return ceil_div(steps_, ceil_div(steps_, splits));  // so that none is left without work
  }

  // The narrowest tiles that fit each of a few numbers of waves, which are then as full as can be.
  void add_widths(Tiling tiling, std::vector<Sm90Plan>& plans) const {
    const TileShape shape = kSm90Tiles[tiling.tile].shape;
    const int unit = unit_of(tiling), across = tiling.cluster_columns;
    const int64_t length = length_across(tiling), down = ceil_div(length_down(tiling), shape.rows);
    if (down < tiling.cluster_rows || ceil_div(length, unit) < across) return;
    const int64_t wave = blocks_in_wave(tiling.cluster_rows * across * tiling.splits, chip_);
    const int64_t strip =
        round_up(down, tiling.cluster_rows) * across * tiling.splits * gemm_.batch();
    const int64_t fewest = ceil_div(length, shape.columns * across);
    const int64_t waves = ceil_div(fewest * strip, wave);
    const int64_t max_waves = tiling.splits > 1 ? 1 : waves + 1;
    int last = 0;
    for (int64_t halves = 2 * waves - 1; halves <= 2 * max_waves; halves += 2 - halves % 2) {
      const int64_t strips = std::max(halves * wave / 2 / strip, fewest);
      tiling.columns = round_up(ceil_div(length, strips * across), unit);
      if (tiling.columns != std::exchange(last, tiling.columns)) plans.push_back(complete(tiling));
    }
  }

  // For a long K and very few tiles.
  void add_stored_splits(Tiling tiling, std::vector<Sm90Plan>& plans) const {
    const Sm90Tile& kind = kSm90Tiles[tiling.tile];
    const int unit = unit_of(tiling), sharers = tiling.cluster_rows * tiling.cluster_columns;
    const int64_t down = ceil_div(gemm_.m, kind.shape.rows);
    for (int width = std::min<int64_t>(kind.shape.columns, round_up(gemm_.n, unit));
         width % unit == 0; width /= 2) {
      const int64_t across = ceil_div(gemm_.n, width);
      if (down % tiling.cluster_rows != 0 || across % tiling.cluster_columns != 0) continue;
      for (int halves = 1; halves <= 2 * kind.blocks_at_once(); halves *= 2) {
        tiling.columns = width;
        tiling.splits =
            blocks_in_wave(sharers, chip_) * halves / 2 / (down * across * gemm_.batch());
        // Fewer splits are better summed in a cluster, which takes no second launch.
        if (splits_of(tiling) > (takes(tiling.tile, true) ? kMaxCluster : 1))
          plans.push_back(complete(tiling));
      }
    }
  }

  const GemmLaunch& gemm_;
  const Activation activation_;
  const Chip& chip_;
  const Sm90Timing timing_;
  const bool a_is_k_major_, b_is_k_major_;
  const int64_t steps_;
};

bool is_forced(const Chip& chip) {
  return chip.forced.kernel == GemmKernel::kTensorCores &&
         size_t(chip.forced.tiling.tile) < kSm90TileCount;
}

// Groups this short are bound by reading their weights. So are too few tiles to fill half the chip.
bool wants_low_tiles(const GroupedGemm& job, const Chip& chip) {
  constexpr int64_t kShortGroup = 32;
  const GemmLaunch& gemm = job.gemm;
  if (job.groups_along_k) return gemm.m <= kLowRows;
  return gemm.m <= kShortGroup * job.groups.count ||
         std::max(job.groups.count, gemm.m / 128) * ceil_div(gemm.n, 256) < chip.sm_count / 2;
}

}  // namespace

int64_t blocks_in_wave(int cluster, const Chip& chip) {
  // A cluster lies within one GPC, and those differ in size. These are an H100's 132 SMs.
  constexpr int kUsable[kMaxCluster] = {132, 132, 117, 120, 110, 102, 105, 120};
  const int64_t usable = chip.sm_count * kUsable[cluster - 1] / kUsable[0];
  return larger(usable / cluster, 1) * cluster;
}

std::vector<Sm90Plan> sm90_candidates(const GemmLaunch& gemm, Activation activation,
                                      const Chip& chip) {
  return Planner(gemm, activation, chip).candidates();
}

std::optional<Sm90Plan> plan_sm90(const GemmLaunch& gemm, Activation activation, const Chip& chip) {
  const Planner planner(gemm, activation, chip);
  const Tiling& forced = chip.forced.tiling;
  if (is_forced(chip) && planner.takes(forced.tile, forced.is_swapped))
    return planner.complete(forced);
  std::optional<Sm90Plan> best;
  for (const Sm90Plan& plan : planner.candidates()) {
    if (!best || plan.time < best->time) best = plan;
  }
  return best;
}

int plan_sm90(const GroupedGemm& job, const Fusion& fusion, const Chip& chip) {
  const uint32_t use = !is_half(job.gemm.dtypes[kA]) ? kFloat32Use
                       : fusion.activation.is_none() ? kGroupedUse
                       : fusion.is_backward()        ? kGradientUse
                                                     : kGroupedFusedUse;
  if (is_forced(chip) && kSm90Tiles[chip.forced.tiling.tile].uses & use)
    return chip.forced.tiling.tile;
  const bool is_low = wants_low_tiles(job, chip);
  const auto cost = [&](const Sm90Tile& tile) {
    if (!(tile.uses & use)) return HUGE_VAL;
    const TileShape shape = tile.shape;
    if (is_low) return double(shape.rows) * shape.columns;
    // Loading a's rows costs as much as this many more columns. Low tiles load b twice as often.
    constexpr int kColumnsPerLoad = 64;
    return double(ceil_div(job.gemm.n, shape.columns)) * (shape.columns + kColumnsPerLoad) *
           (shape.rows == kLowRows ? 2 : 1);
  };
  return std::min_element(kSm90Tiles, std::end(kSm90Tiles),
                          [&](auto& a, auto& b) { return cost(a) < cost(b); }) -
         kSm90Tiles;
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
  return !job.groups_along_k && job.gemm.m <= kLowRows * job.groups.count;
}

}  // namespace gpuops
