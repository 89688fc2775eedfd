#include "core/scatter_launch.h"

namespace gpuops {
namespace {

// Past these, scanning the indices in every block, or the imbalance between blocks, costs more than
// the launches of a sort.
constexpr int64_t kMostScannedIndices = 32 << 10;
constexpr int64_t kMostScannedBytes = 64 << 20;
// Interleaved rows narrower than a sector would be written in fragments.
constexpr int64_t kSectorBytes = 32, kMostFragmentedBytes = 2 << 20;
constexpr int64_t kMostCarryBytes = 15 << 20;
// A slab spans at least a cache line.
constexpr int64_t kNarrowestSlabBytes = 128;
// The indices that all blocks together may scan: about 3 us of reads from the second-level cache.
constexpr int64_t kScanBudget = 2 << 20;

}  // namespace

ScatterLayout lay_out(const ScatterJob& job) {
  const int bytes = bytes_of(job.number);
  const int64_t width = count_points(job.inner);
  int vector = 1;
  if (job.inner_is_contiguous()) {
    const int word =
        widest_word(address_of(job.source) | address_of(job.result) | width * bytes |
                    stride_bits(job.positions, kScatterSource) | stride_bits(job.outer, 0));
    vector = word == kWidestWord ? word / bytes : word > bytes ? 2 : 1;
  }
  return {job.number,
          vector,
          job.source,
          job.result,
          job.indices,
          static_cast<uint32_t>(job.batches),
          static_cast<uint32_t>(job.per_batch()),
          count_points(job.outer),
          width / vector,
          Nest::of(job.positions, kScatterSource),
          Nest::of(job.positions, kScatterIndex),
          Nest::of(job.outer, 0),
          Nest::of(job.inner, 0)};
}

ScanPlan plan_scan(const ScatterLayout& layout, const Chip& chip) {
  const int64_t column_bytes = layout.vector * bytes_of(layout.number), columns = layout.columns();
  const int64_t source_bytes = layout.positions() * columns * column_bytes;
  const int64_t result_bytes = layout.rows() * columns * column_bytes;
  ScanPlan plan{};
  if (is_half(layout.number) && layout.per_batch > kScanListLength)
    plan.carry_bytes = 2 * result_bytes;
  if (layout.source_positions.rank > 1 || layout.per_batch > kMostScannedIndices ||
      source_bytes + result_bytes > kMostScannedBytes || plan.carry_bytes > kMostCarryBytes ||
      (layout.inner_columns * column_bytes < kSectorBytes &&
       source_bytes + result_bytes > kMostFragmentedBytes)) {
    return {};
  }

  // Slabs come first: they spread even one hot row over many blocks.
  const int64_t wanted = std::clamp<int64_t>(kScanBudget / layout.per_batch, chip.multiprocessors,
                                             2 * chip.multiprocessors);
  const int64_t per_batch = std::max<int64_t>(wanted / layout.batches, 1);
  const int64_t lanes = std::max(kNarrowestSlabBytes / column_bytes, ceil_div(columns, per_batch));
  plan.lane_bits = ceil_log2(std::min<int64_t>({lanes, columns, kScanThreads}));
  plan.slabs = static_cast<uint32_t>(ceil_div(columns, 1 << plan.lane_bits));
  const int row_bits = ceil_log2(layout.indices.bound);
  plan.class_bits =
      std::min(row_bits, ceil_log2(std::max<int64_t>(per_batch / plan.slabs, 1) + 1) - 1);
  plan.position_bits = ceil_log2(layout.per_batch);
  const int64_t blocks = int64_t{layout.batches} * plan.slabs << plan.class_bits;
  // A key is a row and a position in 31 bits. Many tiny batches would leave blocks nearly idle.
  if (row_bits - plan.class_bits + plan.position_bits > 31 || blocks > 16 * wanted) return {};
  plan.blocks = static_cast<uint32_t>(blocks);
  return plan;
}

SortedPlan plan_sorted(const ScatterLayout& layout) {
  constexpr int64_t kAlignment = 256;
  SortedPlan plan{ceil_log2(layout.rows() + 1)};
  plan.workspace_bytes = round_up((layout.rows() + 1) * int64_t{sizeof(uint32_t)}, kAlignment);
  // A level is worth its launch while one row could still have a long sum without it.
  while (layout.per_batch >> (plan.levels * kFanOutBits) > 2 * kFanOut) {
    plan.level_at[++plan.levels] = plan.workspace_bytes;
    const int64_t partials = layout.positions() >> (plan.levels * kFanOutBits);
    plan.workspace_bytes += round_up(partials * layout.columns() * layout.sum_bytes(), kAlignment);
  }
  return plan;
}

}  // namespace gpuops
