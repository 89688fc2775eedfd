#include "plan/reduce/segment_launch.h"

namespace gpuops {
namespace {

// Tiles are long, since staging one and joining its sub-warps is time without loads in flight.
constexpr int64_t kBlocksPerSm = 4;
constexpr int64_t kMinStepsPerSubwarp = 8, kMaxStepsPerSubwarp = 256;
constexpr int64_t kCacheLineBytes = 128;

int choose_vector(const SegmentOperands& job, bool has_every_width) {
  const int bytes = bytes_of(job.dtype);
  uint64_t bits = job.weights.head_width * bytes;
  for (const DenseRows& rows : {job.gathered[0], job.gathered[1], job.own[0]})
    bits |= address_of(rows.data) | rows.pitch;
  const int widest = widest_word(bits) / bytes,
            sums = kWidestWord / bytes_of(accumulator_of(job.dtype));
  return has_every_width ? widest : widest >= sums ? sums : 1;
}

// Slices are the grid's slow axis, so one slice of the gathered table is in L2 at a time. That pays
// if rows are read several times, and if a slice of whole cache lines comes near L2's size.
int64_t max_lanes(const SegmentJob& job, int vector, const Chip& chip) {
  const Entries& entries = job.entries;
  const int64_t rows = entries.rows.indices.bound;
  // Both of kWinners' tables are unrounded.
  const bool is_unrounded = job.reduction == Reduction::kWinners;
  const int64_t lane_bytes =
      vector * bytes_of(is_unrounded ? accumulator_of(job.dtype) : job.dtype);
  const auto table_bytes = [&](int64_t lanes) {
    return rows * lanes * lane_bytes * (1 + is_unrounded);
  };
  const int64_t fewest = kCacheLineBytes / lane_bytes;
  if (!entries.rows.has_index() || entries.count() < 2 * rows ||
      job.gathered[0].pitch % kCacheLineBytes != 0 || table_bytes(fewest) > 2 * chip.l2_bytes) {
    return kMaxLanes;
  }
  // Each slice reads the indices again, which the last halving repays only if it then fits.
  if (table_bytes(fewest) > chip.l2_bytes) return smaller(2 * fewest, kMaxLanes);
  int64_t lanes = kMaxLanes;
  while (lanes > fewest && table_bytes(lanes) > chip.l2_bytes) lanes /= 2;
  return lanes;
}

// A sub-warp does `per_step` things for each step, and at most `max_per_team` in all.
SegmentPlan cut_path(const SegmentOperands& job, int vector, int64_t lanes, int64_t slices,
                     int64_t per_step, const Chip& chip,
                     int64_t max_per_subwarp = kMaxStepsPerSubwarp) {
  const int64_t subwarps = kSegmentThreads / lanes,
                path = job.entries.groups.count + job.entries.count();
  const int64_t per_subwarp =
      std::clamp(path * slices * per_step / (kBlocksPerSm * chip.sm_count * subwarps),
                 kMinStepsPerSubwarp, max_per_subwarp);
  const int64_t steps =
      std::clamp<int64_t>(per_subwarp / kStagedPerThread * kStagedPerThread * subwarps / per_step,
                          kStagedPerThread, kMaxTileSteps);
  const int64_t tiles = ceil_div(path, steps);
  // The tile's number is a 31-bit quotient.
  if (tiles * slices >= kInt32Bound)
    throw std::length_error("gpuops: a kernel needs over 2^31 blocks");
  const bool is_cut_first = tiles > 1 && tiles * slices > kBlocksPerSm * chip.sm_count;
  const int64_t starts_bytes = round_up(tiles * int64_t{sizeof(TileStart)}, kWidestWord);
  return {vector,
          FastDivider::of(lanes),
          static_cast<uint32_t>(subwarps),
          static_cast<uint32_t>(steps),
          FastDivider::of(tiles),
          static_cast<uint32_t>(slices),
          FastDivider::of(job.weights.head_width / vector),
          FastDivider::of(job.width / job.weights.head_width),
          is_cut_first,
          starts_bytes,
          is_cut_first ? starts_bytes : 0};
}

// Sub-warps lie along equal slices of a row.
SegmentPlan cut_rows(const SegmentOperands& job, int vector, int64_t max_lanes, const Chip& chip,
                     int64_t max_per_subwarp = kMaxStepsPerSubwarp) {
  const int64_t vectors = ceil_div(job.width, vector), slices = ceil_div(vectors, max_lanes);
  return cut_path(job, vector, ceil_div(vectors, slices), slices, 1, chip, max_per_subwarp);
}

SegmentPlan with_partials(SegmentPlan plan, const SegmentJob& job) {
  if (plan.tiles.divisor > 1)
    plan.workspace_bytes =
        plan.partials_at + plan.tiles.divisor * job.width * 4 * bytes_of(accumulator_of(job.dtype));
  return plan;
}

}  // namespace

SegmentPlan plan_segments(const SegmentJob& job, const Chip& chip) {
  const int aligned = choose_vector(job, has_every_vector(job.reduction));
  // Finding an entry's row costs more than loading one value of it.
  const bool is_ragged = aligned == 1 && has_every_vector(job.reduction) &&
                         job.dtype != DType::kFloat64 && job.width >= kRaggedVector &&
                         job.weights.head_width == job.width;
  const int vector = is_ragged ? kRaggedVector : aligned;
  SegmentPlan plan = cut_rows(job, vector, max_lanes(job, vector, chip), chip);
  plan.is_ragged = is_ragged;
  return with_partials(plan, job);
}

SegmentPlan plan_softmax(const SoftmaxJob& job, const Chip& chip) {
  const int vector = choose_vector(job.shares, false);
  // Slices of one cache line leave many sub-warps, and so long tiles, which few groups span.
  const int64_t lanes = smaller(kCacheLineBytes / (vector * bytes_of(job.shares.dtype)), kMaxLanes);
  return with_partials(cut_rows(job.summary, vector, lanes, chip, kStagedPerThread), job.summary);
}

SegmentPlan plan_entries(const EntryJob& job, const Chip& chip) {
  if (job.value == EntryValue::kGroup) return cut_path(job, 1, 1, 1, 1, chip);
  const int vector = choose_vector(job, false);
  // A sub-warp takes one head, and halves its sums.
  const int64_t lanes =
      smaller(int64_t{1} << ceil_log2(job.weights.head_width / vector), kMaxLanes);
  return cut_path(job, vector, lanes, 1, job.width / job.weights.head_width, chip);
}

}  // namespace gpuops
