#include "plan/reduce/scatter_launch.h"

namespace gpuops {
namespace {

// Past these, filtering the indices in every block, or the imbalance between blocks, costs more
// than the launches of a sort.
constexpr int64_t kMaxFilteredIndices = 128 << 10;
constexpr int64_t kMaxFilteredBytes = 56 << 20;
static_assert(kMaxFilteredIndices / kChunkLength * (kMinCombined - 1) <= kFilterListLength,
              "the keys of one row must fit the list");
constexpr int64_t kMaxWorkspaceBytes = 14 << 20;  // beyond an eighth of the source
// Rows narrower than a sector are written in fragments.
constexpr int64_t kSectorBytes = 32, kMaxFragmentedBytes = 4 << 20;
// A slice spans at least a cache line of sums.
constexpr int64_t kMinLanes = 8;
// A list this short sorts quickly...
constexpr int64_t kShortList = 192;
// ...and from this length on, combining is quicker than sorting.
constexpr int64_t kLongList = 512;

// Wider rows are read faster whole than a slice at a time.
constexpr int64_t kWideRowBytes = 4096;

// With more indices, the room for their sum would leave a term under 38 bits.
constexpr int64_t kMaxFixedIndices = 16 << 20;
// Atomics are quick only while their bins stay in L2.
constexpr int64_t kMaxFixedBytes = 32 << 20;

// A block sends one atomic for a frequent bin however many terms it takes, so blocks are few.
constexpr int kFixedBlocksPerSm = 4;

bool is_integer(DType dtype) { return dtype == DType::kInt32 || dtype == DType::kInt64; }

// Fixed point takes four launches, and a time for each term and bin. Filtering takes one for each
// index of a batch, and sorting a long start and a shorter one for every index.
bool is_quickest_in_fixed_point(const ScatterLayout& layout, bool can_filter, int64_t work) {
  constexpr int64_t kMaxOrdered = 8192, kWorkPerFiltered = 24, kWorkPerSorted = 2;
  constexpr int64_t kWorkPerFilter = 200'000, kWorkPerSort = 2'800'000;
  const int64_t indices = can_filter ? layout.per_batch : layout.positions();
  return indices > kMaxOrdered && work <= (can_filter ? kWorkPerFilter + kWorkPerFiltered * indices
                                                      : kWorkPerSort + kWorkPerSorted * indices);
}

// log2 of the columns in a slice, so that there are at most `max_slices` if a block is wide
// enough.
int choose_lane_bits(int64_t columns, int64_t max_slices, int64_t threads) {
  const int64_t lanes = std::max(kMinLanes, ceil_div(columns, std::max<int64_t>(max_slices, 1)));
  return ceil_log2(std::min({lanes, columns, threads}));
}

}  // namespace

ScatterLayout lay_out(const ScatterJob& job) {
  const int bytes = bytes_of(job.dtype);
  const int64_t width = count_points(job.inner);
  int vector = 1;
  if (job.inner_is_contiguous()) {
    const int word =
        widest_word(address_of(job.source) | address_of(job.result) | width * bytes |
                    stride_bits(job.positions, kScatterSource) | stride_bits(job.outer, 0));
    vector = word == kWidestWord ? word / bytes : word > bytes ? 2 : 1;
  }
  return {job.dtype,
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

FilterPlan plan_filter(const ScatterLayout& layout, const Chip& chip) {
  const int64_t bytes = bytes_of(layout.dtype), width = layout.inner_columns * layout.vector;
  const int64_t row_bytes = layout.outer_points * width * bytes, indices = layout.per_batch;
  // An entry holds a row, a flag and a place in a chunk.
  if (layout.source_positions.rank > 1 || layout.inner.rank > 1 || indices > kMaxFilteredIndices ||
      layout.indices.bound >> (30 - kChunkBits) != 0 ||
      row_bytes > kMaxFilteredBytes / (layout.positions() + layout.rows()) ||
      (width * bytes < kSectorBytes && layout.rows() * row_bytes > kMaxFragmentedBytes)) {
    return {};
  }
  const int64_t values = kWidestWord / std::max<int64_t>(bytes, 4),
                inner_columns = ceil_div(width, values);
  const int64_t columns = layout.outer_points * inner_columns;

  // Two blocks fit an SM, but with many indices one does better, as each reads them all.
  const int64_t wanted = chip.sm_count * (indices > 128 * columns + 4096 ? 1 : 2);
  const int64_t per_batch = std::max<int64_t>(wanted / layout.batches, 1);
  const int row_bits = ceil_log2(layout.indices.bound);
  FilterPlan plan{0, layout.vector >= values, static_cast<uint32_t>(width),
                  static_cast<uint32_t>(columns), FastDivider::of(inner_columns)};
  // Once lists are short, slices come before classes: they spread even one row over many blocks.
  const int min_class_bits = std::min(row_bits, ceil_log2(ceil_div(indices, kShortList)));
  plan.lane_bits = choose_lane_bits(columns, per_batch >> min_class_bits, kFilterThreads);
  plan.slices = FastDivider::of(ceil_div(columns, 1 << plan.lane_bits));
  plan.class_bits =
      std::min(row_bits, ceil_log2(std::max<int64_t>(per_batch / plan.slices.divisor, 1) + 1) - 1);
  plan.chunks = static_cast<uint32_t>(ceil_div(indices, kChunkLength));
  plan.chunk_bits = ceil_log2(plan.chunks);
  const int64_t blocks = int64_t{layout.batches} * plan.slices.divisor << plan.class_bits;
  // A key has 31 bits. Many tiny batches would leave blocks nearly idle.
  if (row_bits - plan.class_bits + plan.chunk_bits + kChunkBits + 1 > 31 || blocks > 16 * wanted)
    return {};
  plan.blocks = static_cast<uint32_t>(blocks);

  const int64_t list = indices / std::min(layout.indices.bound, int64_t{1} << plan.class_bits);
  plan.combines = indices > kMaxUncombined || list > kLongList;
  if (!plan.combines) return plan;
  const int64_t chunks = int64_t{layout.batches} * plan.chunks;
  plan.chunk_lane_bits = choose_lane_bits(columns, 2 * chip.sm_count / chunks, kChunkLength);
  plan.chunk_slices = FastDivider::of(ceil_div(columns, 1 << plan.chunk_lane_bits));
  plan.workspace_bytes =
      chunks * (kChunkLength * sizeof(uint32_t) + kPartialsPerChunk * columns * kWidestWord);
  return plan.workspace_bytes <= kMaxWorkspaceBytes + layout.positions() * row_bytes / 8
             ? plan
             : FilterPlan{};
}

std::optional<SegmentJob> as_segments(const ScatterLayout& layout, const SortedPositions& sorted,
                                      const Chip& chip) {
  const int64_t bytes = bytes_of(layout.dtype), width = layout.inner_columns * layout.vector;
  const int64_t pitch = layout.source_positions.stride[0], count = layout.positions();
  const bool are_rows = layout.source_positions.rank <= 1 && layout.outer_points == 1 &&
                        (width == 1 || (layout.inner.rank == 1 && layout.inner.stride[0] == bytes));
  if (!are_rows || is_integer(layout.dtype) || width * bytes >= kWideRowBytes || pitch > UINT32_MAX)
    return {};
  const auto list = [&](const uint32_t* values) {
    return Indices{reinterpret_cast<const char*>(values), count, false, IndexMode::kPad,
                   layout.indices.op};
  };
  SegmentJob job{
      {layout.dtype, {{list(sorted.offsets), 4, layout.rows()}, {list(sorted.order), 4}}, width},
      Reduction::kSum};
  job.gathered[0] = {layout.source, static_cast<uint32_t>(pitch)};
  job.weights.head_width = width, job.sign = 1, job.result = layout.result;
  if (plan_segments(job, chip).workspace_bytes > kMaxWorkspaceBytes + count * width * bytes / 8)
    return {};
  return job;
}

SortedPlan plan_sorted(const ScatterLayout& layout) {
  constexpr int64_t kAlignment = 256;
  SortedPlan plan{};
  // A level is worth its launch while one row could still have a long sum without it.
  while (layout.per_batch >> (plan.levels * kFanOutBits) > 2 * kFanOut) {
    plan.level_at[++plan.levels] = plan.workspace_bytes;
    const int64_t partials = layout.positions() >> (plan.levels * kFanOutBits);
    plan.workspace_bytes += round_up(partials * layout.columns() * layout.sum_bytes(), kAlignment);
  }
  return plan;
}

FixedPlan plan_fixed_point(const ScatterLayout& layout, const FilterPlan& filter,
                           const Chip& chip) {
  const int64_t width = layout.inner_columns * layout.vector, positions = layout.positions();
  const int64_t row_values = layout.outer_points * width;
  const int64_t terms = positions * row_values, bins = layout.rows() * row_values;
  if (layout.source_positions.rank > 1 || layout.inner.rank > 1 || layout.outer.rank > 1 ||
      layout.per_batch > kMaxFixedIndices || terms >= kInt32Bound / 2 ||
      !is_quickest_in_fixed_point(layout, filter.blocks > 0, terms + bins / 2)) {
    return {};
  }
  const bool is_exact = is_integer(layout.dtype);
  const int64_t largest_at = bins * limbs_of(bytes_of(layout.dtype), is_exact) * 8;
  const int64_t bytes = round_up(largest_at + (is_exact ? 0 : bins * 4), kWidestWord);
  const int64_t allowed = kMaxWorkspaceBytes + 48 * positions + 8 * layout.rows();
  if (bytes > std::min(kMaxFixedBytes, allowed)) return {};
  // A double holds a term and one bit more, to round it by.
  const int limb_bits = std::min(62 - ceil_log2(layout.per_batch), 52);
  const int64_t shares = ceil_div(terms, kFixedThreads * kTermsPerThread);
  const int64_t rounds = ceil_div(shares, kFixedBlocksPerSm * chip.sm_count);
  return {static_cast<uint32_t>(bins),
          static_cast<uint32_t>(terms),
          static_cast<uint32_t>(ceil_div(shares, rounds)),
          FastDivider::of(width),
          FastDivider::of(positions),
          FastDivider::of(layout.per_batch),
          limb_bits,
          largest_at,
          bytes};
}

}  // namespace gpuops
