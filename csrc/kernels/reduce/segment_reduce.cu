// Reduces groups of gathered rows. plan/reduce/segment_launch.h has the design.
#include "kernels/common/streaming.cuh"
#include "kernels/reduce/entry_tile.cuh"

namespace gpuops::kernels {
namespace {

using ReduceLaunch = SegmentLaunch<SegmentJob>;

template <Reduction R, class T>
using RuleOf = Reducer<R, T, DeviceMath<AccOf<T>>, AccOf<T>>;

// A group that spans more tiles is joined by a whole block.
constexpr uint32_t kMostJoinedByTeam = 16;

enum TilePart { kFirstGroup, kOpenGroup };

template <class Acc>
GPUOPS_DEVICE Partial<Acc>* partials_of(const ReduceLaunch& launch, int64_t tile, TilePart part) {
  return reinterpret_cast<Partial<Acc>*>(launch.workspace + launch.plan.partials_at) +
         (2 * tile + part) * launch.job.width;
}

template <class Rule, int Count>
GPUOPS_DEVICE void finish_group(const SegmentJob& job, const Partials<Rule, Count>& sums,
                                uint32_t group, int64_t column) {
  using Result = typename Rule::Result;
  Held<typename Rule::Stored, Count> own;
  own.load(job.own[0], group, Rule::kOwnsInFinish, column);
  Pack<Result, Count> values, tallies;
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    const auto finished = Rule::finish(sums.at(i), own.at(i), job.sign, job.divides);
    values.at[i] = narrow<Result>(finished.value), tallies.at[i] = narrow<Result>(finished.tally);
  }
  Result* const to = reinterpret_cast<Result*>(job.result) +
                     group * job.width * (Rule::kTalliesColumns ? 2 : 1) + column;
  // A wide result is read again at once. Any other would only push the table out of L2.
  if (!Rule::kIsWide) return store_once(to, values);
  *reinterpret_cast<Pack<Result, Count>*>(to) = values;
  if (Rule::kTalliesColumns) *reinterpret_cast<Pack<Result, Count>*>(to + job.width) = tallies;
}

// One thread's walk over its team's entries. It finishes every group that ends there but the first,
// which earlier teams may share.
template <class Rule, int Count, int Batch>
struct TeamWalk {
  using T = typename Rule::Stored;
  using Acc = typename Rule::Acc;
  static constexpr int kBatch = Batch;
  static constexpr uint32_t kNone = ~0u;

  using Gathered = typename Rule::Gathered;

  const SegmentJob& job;
  const int64_t column;
  const DenseRows tables[2], own_rows, weight_rows;
  Partials<Rule, Count> first, open;
  uint32_t first_group = kNone;

  GPUOPS_DEVICE TeamWalk(const SegmentJob& job, int64_t column, int64_t head)
      : job(job),
        column(column),
        tables{from_column<Gathered>(job.gathered[0], column),
               from_column<Gathered>(job.gathered[1], column)},
        own_rows(from_column<T>(job.own[0], column)),
        weight_rows(
            from_column<char>(job.weights.rows, head * (job.weights.are_float32 ? 4 : sizeof(T)))) {
    first.clear(), open.clear();
  }

  GPUOPS_DEVICE void add_batch(const StagedEntries& staged, Slots slots, uint32_t start) {
    const int32_t* const rows = staged.rows + start;
    const uint32_t* const groups = staged.groups + start;
    Held<Gathered, Count> gathered[2][kBatch];
    Held<T, Count> own[kBatch];
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      gathered[0][b].load(tables[0], rows[b], rows[b] >= 0);
      gathered[1][b].load(tables[1], rows[b], Rule::kGathersTwo && rows[b] >= 0);
      own[b].load(own_rows, groups[b],
                  Rule::kOwnsInTerm && rows[b] >= 0 && groups[b] < job.entries.groups.count);
    }
    Acc weights[kBatch];
    if (slots == Slots::kWeights) {
#pragma unroll
      for (int b = 0; b < kBatch; ++b) weights[b] = staged.weights[start + b];
    } else {
      load_weights<T>(
          weights, job.weights, weight_rows, [&](int b) { return staged.slots[start + b]; },
          [](int) { return 0; });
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
      if (!is_first) finish_group(job, open, groups[b], column);
      open.clear();
    }
  }
};

// What a stretch of teams leaves open, and whether any group ended in it.
template <class Rule, int Count>
struct Carry {
  Partials<Rule, Count> open;
  bool has_end;
};

template <class Rule, int Count>
GPUOPS_DEVICE void prepend(Partials<Rule, Count>& later, Partials<Rule, Count> earlier) {
#pragma unroll
  for (int i = 0; i < Count; ++i) earlier.join(i, later.at(i));
  later = earlier;
}

// A segmented scan. Each thread's place then holds the carry of the teams up to its own.
template <class Rule, int Count>
GPUOPS_DEVICE void scan_teams(Carry<Rule, Count>* carries, Carry<Rule, Count> own, uint32_t lanes) {
  for (uint32_t gap = lanes;; gap *= 2) {
    __syncthreads();
    carries[threadIdx.x] = own;
    __syncthreads();
    if (gap >= kSegmentThreads) return;
    if (threadIdx.x < gap || own.has_end) continue;
    prepend(own.open, carries[threadIdx.x - gap].open);
    own.has_end = carries[threadIdx.x - gap].has_end;
  }
}

template <class Rule, int Count>
GPUOPS_DEVICE void clear_empty_groups(const ReduceLaunch& launch, const EntryTile& tile,
                                      const bool* is_empty, int64_t column) {
  using Values = Pack<typename Rule::Result, Count>;
  const SegmentJob& job = launch.job;
  auto* const first =
      reinterpret_cast<typename Rule::Result*>(job.result) + tile.first_group * job.width + column;
  const uint32_t count = smaller(tile.end_group - tile.first_group, kMostTileSteps);
#pragma unroll 2
  for (uint32_t g = tile.team; g < count; g += launch.plan.teams) {
    if (is_empty[g]) store_once(first + g * job.width, Values{});
  }
}

// Entries that a thread has in flight. With these, the registers hold four blocks on an SM.
template <class Rule, int Count>
constexpr int kUsualBatch = Count == 1 && sizeof(typename Rule::Acc) == 4 ? 8
                            : Rule::kOwnsInTerm                           ? 2
                                                                          : 4;

template <class Rule, int Count, int Batch = kUsualBatch<Rule, Count>>
__global__ void __launch_bounds__(
    kSegmentThreads, Batch > kUsualBatch<Rule, Count> || sizeof(typename Rule::Acc) == 8 ? 3 : 4)
    reduce_kernel(const __grid_constant__ ReduceLaunch launch) {
  using Walk = TeamWalk<Rule, Count, Batch>;
  __shared__ union {
    StagedEntries staged;
    Carry<Rule, Count> carries[kSegmentThreads];
  } shared;
  __shared__ bool is_empty[kMostTileSteps];
  const SegmentJob& job = launch.job;
  const SegmentPlan& plan = launch.plan;
  const EntryTile tile(launch);
  // An entry's only weight is loaded once, and not by every lane.
  const Slots slots = !job.weights.rows.data ? Slots::kNone
                      : plan.heads.divisor == 1 && sizeof(typename Rule::Acc) == 4
                          ? Slots::kWeights
                          : Slots::kNumbers;
  tile.stage<typename Rule::Stored>(shared.staged, job, slots, is_empty);
  const uint32_t lanes = plan.lanes.divisor, vector = tile.slice * lanes + tile.lane;
  const int64_t column = int64_t{vector} * Count;
  const bool works = tile.team < plan.teams && column < job.width;

  Walk walk(job, column, plan.per_head.divide(vector));
  if (works) {
    const uint32_t share = round_up(ceil_div(tile.length, plan.teams), Walk::kBatch);
    const uint32_t end = smaller((tile.team + 1) * share, tile.length);
#pragma unroll 1
    for (uint32_t start = tile.team * share; start < end; start += Walk::kBatch)
      walk.add_batch(shared.staged, slots, start / Walk::kBatch * Walk::kBatch);
    if (!Rule::kIsWide) clear_empty_groups<Rule, Count>(launch, tile, is_empty, column);
  }
  const bool has_end = walk.first_group != Walk::kNone;
  scan_teams(shared.carries, {walk.open, has_end}, lanes);
  if (!works) return;

  const auto keep = [&](const Partials<Rule, Count>& sums, TilePart part) {
#pragma unroll
    for (int i = 0; i < Count; ++i)
      partials_of<typename Rule::Acc>(launch, tile.number, part)[column + i] = sums.at(i);
  };
  if (tile.team + 1 == plan.teams && tile.number + 1 < plan.tiles.divisor)
    keep(shared.carries[threadIdx.x].open, kOpenGroup);
  if (!has_end) return;
  if (tile.team > 0) prepend(walk.first, shared.carries[threadIdx.x - lanes].open);
  if (tile.number > 0 && job.entries.groups.start(walk.first_group) < tile.first_entry) {
    keep(walk.first, kFirstGroup);
  } else {
    finish_group(job, walk.first, walk.first_group, column);
  }
}

// The open groups of tiles [first, end), in order.
template <class Rule>
GPUOPS_DEVICE auto join_tiles(const ReduceLaunch& launch, uint32_t first, uint32_t end,
                              int64_t column) {
  constexpr int kBatch = 8;
  auto all = Rule::none();
#pragma unroll 1
  for (; first < end; first += kBatch) {
    decltype(all) held[kBatch];
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      held[b] = first + b < end
                    ? partials_of<typename Rule::Acc>(launch, first + b, kOpenGroup)[column]
                    : Rule::none();
    }
#pragma unroll
    for (int b = 0; b < kBatch; ++b) all = Rule::join(all, held[b]);
  }
  return all;
}

// Finishes the groups that span tiles. A team takes the one that ends in its tile.
template <class Rule>
__global__ void __launch_bounds__(kSegmentThreads)
    join_kernel(const __grid_constant__ ReduceLaunch launch, int lane_bits, uint32_t slices) {
  __shared__ uint32_t spans[kSegmentThreads];
  __shared__ Partial<typename Rule::Acc> shares[kSegmentThreads];
  const uint32_t teams = kSegmentThreads >> lane_bits, team = threadIdx.x >> lane_bits;
  const uint32_t first_tile = blockIdx.x / slices * teams, tile = first_tile + team;
  const uint32_t lane = threadIdx.x - (team << lane_bits);
  const int64_t column = (blockIdx.x % slices << lane_bits) + lane;
  const bool has_column = column < launch.job.width;
  pdl_wait();

  // How many earlier tiles have a part of the group.
  const TileStart from = launch.start_of(tile);
  uint32_t span = 0;
  if (from.group < launch.start_of(tile + 1).group) {
    const int64_t start = launch.job.entries.groups.start(from.group);
    if (0 <= start && start < from.entry)
      span = tile - smaller(static_cast<uint32_t>(start + from.group) / launch.plan.steps, tile);
  }
  if (lane == 0) spans[team] = span;
  __syncthreads();

  auto all = Rule::none();
  if (has_column && span <= kMostJoinedByTeam)
    all = join_tiles<Rule>(launch, tile - span, tile, column);
  for (uint32_t owner = 0; owner < teams; ++owner) {
    if (spans[owner] <= kMostJoinedByTeam) continue;
    const uint32_t end = first_tile + owner, share = ceil_div(spans[owner], teams);
    const uint32_t first = end - spans[owner] + team * share;
    shares[threadIdx.x] = has_column
                              ? join_tiles<Rule>(launch, first, smaller(first + share, end), column)
                              : Rule::none();
    __syncthreads();
    for (uint32_t t = 0; team == owner && t < teams; ++t)
      all = Rule::join(all, shares[(t << lane_bits) + lane]);
    __syncthreads();
  }
  if (span == 0 || !has_column) return;
  Partials<Rule, 1> sums;
  sums.set(0, Rule::join(all, partials_of<typename Rule::Acc>(launch, tile, kFirstGroup)[column]));
  finish_group(launch.job, sums, from.group, column);
}

}  // namespace

void reduce_segments(const SegmentJob& job, const SegmentPlan& plan, char* workspace,
                     Stream stream) {
  const ReduceLaunch launch{job, plan, workspace};
  with_reduction(job, [&](auto reduction, auto value) {
    constexpr Reduction kReduction = decltype(reduction)::value;
    using Rule = RuleOf<kReduction, decltype(value)>;
    with_vector<decltype(value), has_every_vector(kReduction)>(plan.vector, [&](auto count) {
      constexpr int kCount = decltype(count)::value;
      auto kernel = reduce_kernel<Rule, kCount>;
      // Wide teams are few, and gain more from a longer batch than from a fourth block. Other sums
      // would spill.
      if constexpr (std::is_same_v<Rule, RuleOf<Reduction::kSum, float>> && kCount == 4) {
        if (plan.lanes.divisor > 8) kernel = reduce_kernel<Rule, kCount, 8>;
      }
      launch_pdl(kernel, plan.blocks(), kSegmentThreads, stream, launch);
    });
    if (plan.tiles.divisor == 1) return;
    const int lane_bits = ceil_log2(smaller(job.width, kMostLanes));
    const auto slices = static_cast<uint32_t>(ceil_div(job.width, kMostLanes));
    launch_pdl(join_kernel<Rule>,
               int64_t{slices} * ceil_div(plan.tiles.divisor, kSegmentThreads >> lane_bits),
               kSegmentThreads, stream, launch, lane_bits, slices);
  });
}

}  // namespace gpuops::kernels
