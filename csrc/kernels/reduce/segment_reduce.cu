// Reduces groups of gathered rows. plan/reduce/segment_launch.h has the design.
#include "kernels/reduce/join.cuh"

namespace gpuops::kernels {
namespace {

// One thread's walk over its sub-warp's entries. It finishes every group that ends there but the
// first, which earlier sub-warps may share.
template <class Rule, int Count, int Batch, bool IsRagged>
struct SubwarpWalk {
  using T = typename Rule::Stored;
  using Acc = typename Rule::Acc;
  static constexpr int kBatch = Batch;
  static constexpr uint32_t kNone = ~0u;

  using Gathered = typename Rule::Gathered;

  const SegmentJob& job;
  const int64_t column;
  const DenseRows tables[2], own_rows, weight_table;
  Partials<Rule, Count> first, open;
  uint32_t first_group = kNone;

  GPUOPS_DEVICE SubwarpWalk(const SegmentJob& job, int64_t column, int64_t head)
      : job(job),
        column(column),
        tables{from_column<Gathered>(job.gathered[0], column),
               from_column<Gathered>(job.gathered[1], column)},
        own_rows(from_column<T>(job.own[0], column)),
        weight_table(
            from_column<char>(job.weights.rows, head * (job.weights.are_float32 ? 4 : sizeof(T)))) {
    first.clear(), open.clear();
  }

  GPUOPS_DEVICE void add_batch(const StagedEntries& staged, WeightRows weight_rows,
                               uint32_t start) {
    const int32_t* const rows = staged.rows + start;
    const uint32_t* const groups = staged.groups + start;
    Held<Gathered, Count, IsRagged> gathered[2][kBatch];
    Held<T, Count> own[kBatch];
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      gathered[0][b].load(tables[0], rows[b], rows[b] >= 0);
      gathered[1][b].load(tables[1], rows[b], Rule::kGathersTwo && rows[b] >= 0);
      own[b].load(own_rows, groups[b],
                  Rule::kOwnsInTerm && rows[b] >= 0 && groups[b] < job.entries.groups.count);
    }
    Acc weights[kBatch];
    if (weight_rows == WeightRows::kWeights) {
#pragma unroll
      for (int b = 0; b < kBatch; ++b) weights[b] = staged.weights[start + b];
    } else {
      load_weights<T>(weights, job.weights, weight_table, staged.weight_rows + start);
    }
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      if (rows[b] >= 0) {
        const Acc weight = Rule::kIsSigned ? weights[b] * job.sign : weights[b];
#pragma unroll
        for (int i = 0; i < Count; ++i)
          open.join(i,
                    Rule::term(gathered[0][b].at(i), gathered[1][b].at(i), own[b].at(i), weight));
      }
      if (__builtin_expect(groups[b] == groups[b + 1], true)) continue;
      // With a branch here, ptxas copies both partials for every entry.
      const bool is_first = first_group == kNone;
#pragma unroll
      for (int i = 0; i < Count; ++i) first.set(i, is_first ? open.at(i) : first.at(i));
      first_group = smaller(first_group, groups[b]);
      if (!is_first) finish_group<IsRagged>(job, open, groups[b], column);
      open.clear();
    }
  }
};

template <class Rule, int Count, bool IsRagged>
GPUOPS_DEVICE void clear_empty_groups(const ReduceLaunch& launch, const EntryTile& tile,
                                      const bool* is_empty, int64_t column) {
  using Values = Pack<typename Rule::Result, Count>;
  const SegmentJob& job = launch.job;
  auto* const first =
      reinterpret_cast<typename Rule::Result*>(job.result) + tile.first_group * job.width + column;
  const uint32_t count = smaller(tile.end_group - tile.first_group, kMaxTileSteps);
#pragma unroll 2
  for (uint32_t g = tile.subwarp; g < count; g += launch.plan.subwarps) {
    if (is_empty[g]) store_result<IsRagged>(first + g * job.width, Values{});
  }
}

// Entries that a thread has in flight. With these, the registers hold four blocks on an SM.
template <class Rule, int Count>
constexpr int kUsualBatch = Count == 1 && sizeof(typename Rule::Acc) == 4 ? 8
                            : Rule::kOwnsInTerm                           ? 2
                                                                          : 4;

template <class Rule, int Count, int Batch = kUsualBatch<Rule, Count>, bool IsRagged = false>
__global__ void __launch_bounds__(
    kSegmentThreads, Batch > kUsualBatch<Rule, Count> || sizeof(typename Rule::Acc) == 8 ? 3 : 4)
    reduce_kernel(const __grid_constant__ ReduceLaunch launch) {
  using Walk = SubwarpWalk<Rule, Count, Batch, IsRagged>;
  __shared__ union {
    StagedEntries staged;
    Carry<Rule, Count> carries[kSegmentThreads];
  } shared;
  __shared__ bool is_empty[kMaxTileSteps];
  const SegmentJob& job = launch.job;
  const SegmentPlan& plan = launch.plan;
  const EntryTile tile(launch);
  // An entry's only weight is loaded once, and not by every lane.
  const WeightRows weight_rows = !job.weights.rows.data ? WeightRows::kNone
                                 : plan.heads.divisor == 1 && sizeof(typename Rule::Acc) == 4
                                     ? WeightRows::kWeights
                                     : WeightRows::kNumbers;
  tile.stage<typename Rule::Stored>(shared.staged, job, weight_rows, is_empty);
  const uint32_t lanes = plan.lanes.divisor, vector = tile.slice * lanes + tile.lane;
  const bool works = tile.subwarp < plan.subwarps && int64_t{vector} * Count < job.width;
  // A ragged row's last vector overlaps the one before, and gives the same bits.
  const int64_t column =
      IsRagged ? smaller(int64_t{vector} * Count, job.width - Count) : int64_t{vector} * Count;

  Walk walk(job, column, IsRagged ? 0 : plan.per_head.divide(vector));
  if (works) {
    const uint32_t share = round_up(ceil_div(tile.length, plan.subwarps), Walk::kBatch);
    const uint32_t end = smaller((tile.subwarp + 1) * share, tile.length);
#pragma unroll 1
    for (uint32_t start = tile.subwarp * share; start < end; start += Walk::kBatch)
      walk.add_batch(shared.staged, weight_rows, start / Walk::kBatch * Walk::kBatch);
    if (!Rule::kStoresAccumulators)
      clear_empty_groups<Rule, Count, IsRagged>(launch, tile, is_empty, column);
  }
  const bool has_end = walk.first_group != Walk::kNone;
  scan_subwarps(shared.carries, {walk.open, has_end}, lanes);
  if (!works) return;

  if (tile.subwarp + 1 == plan.subwarps && tile.number + 1 < plan.tiles.divisor)
    keep_partials(launch, shared.carries[threadIdx.x].open, tile.number, kOpenGroup, column);
  if (!has_end) return;
  if (tile.subwarp > 0) prepend(walk.first, shared.carries[threadIdx.x - lanes].open);
  if (tile.number > 0 && job.entries.groups.start(walk.first_group) < tile.first_entry) {
    keep_partials(launch, walk.first, tile.number, kFirstGroup, column);
  } else {
    finish_group<IsRagged>(job, walk.first, walk.first_group, column);
  }
}

template <Reduction R, class T>
void launch_reduction(const ReduceLaunch& launch, Stream stream) {
  using Rule = RuleOf<R, T>;
  const SegmentPlan& plan = launch.plan;
  with_vector<T, has_every_vector(R)>(plan.vector, [&](auto count) {
    constexpr int kCount = decltype(count)::value;
    auto kernel = reduce_kernel<Rule, kCount>;
    // Wide sub-warps are few, and gain more from a longer batch than from a fourth block. Other
    // sums would spill.
    if constexpr (std::is_same_v<Rule, RuleOf<Reduction::kSum, float>> && kCount == 4) {
      if (plan.lanes.divisor > 8) kernel = reduce_kernel<Rule, kCount, 8>;
    }
    if constexpr (has_every_vector(R) && kCount == kRaggedVector) {
      if (plan.is_ragged) kernel = reduce_kernel<Rule, kCount, kUsualBatch<Rule, kCount>, true>;
    }
    launch_pdl(kernel, plan.blocks(), kSegmentThreads, stream, launch);
  });
  if (plan.tiles.divisor > 1) launch_join<Rule>(launch, stream);
}

}  // namespace

void reduce_segments(const SegmentJob& job, const SegmentPlan& plan, char* workspace,
                     Stream stream) {
  with_reduction(job, [&](auto reduction, auto value) {
    constexpr Reduction kReduction = decltype(reduction)::value;
    // These two come only in a SoftmaxJob, which has kernels of its own.
    if constexpr (kReduction != Reduction::kSoftmax && kReduction != Reduction::kProducts)
      launch_reduction<kReduction, decltype(value)>({job, plan, workspace}, stream);
  });
}

}  // namespace gpuops::kernels
