// Joins the partials of a group that several sub-warps or tiles share, in a fixed order.
#pragma once

#include "kernels/reduce/entry_tile.cuh"

namespace gpuops::kernels {
namespace {

using ReduceLaunch = SegmentLaunch<SegmentJob>;

template <Reduction R, class T>
using RuleOf = Reducer<R, T, DeviceMath<AccOf<T>>, AccOf<T>>;

// A group that spans more tiles is joined by a whole block.
constexpr uint32_t kMaxJoinedBySubwarp = 16;

enum TilePart { kFirstGroup, kOpenGroup };

template <class Acc>
GPUOPS_DEVICE Partial<Acc>* partials_of(const ReduceLaunch& launch, int64_t tile, TilePart part) {
  return reinterpret_cast<Partial<Acc>*>(launch.workspace + launch.plan.partials_at) +
         (2 * tile + part) * launch.job.width;
}

template <class Rule, int Count>
GPUOPS_DEVICE void keep_partials(const ReduceLaunch& launch, const Partials<Rule, Count>& sums,
                                 uint32_t tile, TilePart part, int64_t column) {
#pragma unroll
  for (int i = 0; i < Count; ++i)
    partials_of<typename Rule::Acc>(launch, tile, part)[column + i] = sums.at(i);
}

template <bool IsRagged = false, class Rule, int Count>
GPUOPS_DEVICE void finish_group(const SegmentJob& job, const Partials<Rule, Count>& sums,
                                uint32_t group, int64_t column) {
  using Result = typename Rule::Result;
  Held<typename Rule::Stored, Count> own;
  own.load(job.own[0], group, Rule::kOwnsInFinish, column);
  Pack<Result, Count> values, tallies;
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    const auto finished = Rule::finish(sums.at(i), own.at(i), job);
    values.at[i] = narrow<Result>(finished.value), tallies.at[i] = narrow<Result>(finished.tally);
  }
  Result* const to = reinterpret_cast<Result*>(job.result) +
                     group * job.width * (Rule::kTalliesColumns ? 2 : 1) + column;
  // An unrounded result is read again at once. Any other would only push the table out of L2.
  if (!Rule::kStoresAccumulators) return store_result<IsRagged>(to, values);
  *reinterpret_cast<Pack<Result, Count>*>(to) = values;
  if (Rule::kTalliesColumns) *reinterpret_cast<Pack<Result, Count>*>(to + job.width) = tallies;
}

// What a stretch of sub-warps leaves open, and whether any group ended in it.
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

// A segmented scan. Each thread's place then holds the carry of the sub-warps up to its own.
template <class Rule, int Count>
GPUOPS_DEVICE void scan_subwarps(Carry<Rule, Count>* carries, Carry<Rule, Count> own,
                                 uint32_t lanes) {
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

// Finishes the groups that span tiles. A sub-warp takes the one that ends in its tile.
template <class Rule>
__global__ void __launch_bounds__(kSegmentThreads)
    join_kernel(const __grid_constant__ ReduceLaunch launch, int lane_bits, uint32_t slices) {
  __shared__ uint32_t spans[kSegmentThreads], long_owners;
  __shared__ Partial<typename Rule::Acc> shares[kSegmentThreads];
  const uint32_t subwarps = kSegmentThreads >> lane_bits, subwarp = threadIdx.x >> lane_bits;
  const uint32_t first_tile = blockIdx.x / slices * subwarps, tile = first_tile + subwarp;
  const uint32_t lane = threadIdx.x - (subwarp << lane_bits);
  const int64_t column = (blockIdx.x % slices << lane_bits) + lane;
  const bool has_column = column < launch.job.width;
  if (threadIdx.x == 0) long_owners = 0;
  __syncthreads();
  pdl_wait();

  // How many earlier tiles have a part of the group.
  const TileStart from = launch.start_of(tile);
  uint32_t span = 0;
  if (from.group < launch.start_of(tile + 1).group) {
    const int64_t start = launch.job.entries.groups.start(from.group);
    if (0 <= start && start < from.entry)
      span = tile - smaller(static_cast<uint32_t>(start + from.group) / launch.plan.steps, tile);
  }
  if (lane == 0) spans[subwarp] = span;
  if (lane == 0 && span > kMaxJoinedBySubwarp) atomicAdd(&long_owners, 1u);
  __syncthreads();

  auto all = Rule::none();
  if (has_column && span <= kMaxJoinedBySubwarp)
    all = join_tiles<Rule>(launch, tile - span, tile, column);
  for (uint32_t owner = 0, left = long_owners; left > 0; ++owner) {
    if (spans[owner] <= kMaxJoinedBySubwarp) continue;
    --left;
    const uint32_t end = first_tile + owner, share = ceil_div(spans[owner], subwarps);
    const uint32_t first = end - spans[owner] + subwarp * share;
    shares[threadIdx.x] = has_column
                              ? join_tiles<Rule>(launch, first, smaller(first + share, end), column)
                              : Rule::none();
    __syncthreads();
    for (uint32_t t = 0; subwarp == owner && t < subwarps; ++t)
      all = Rule::join(all, shares[(t << lane_bits) + lane]);
    __syncthreads();
  }
  if (span == 0 || !has_column) return;
  Partials<Rule, 1> sums;
  sums.set(0, Rule::join(all, partials_of<typename Rule::Acc>(launch, tile, kFirstGroup)[column]));
  finish_group(launch.job, sums, from.group, column);
}

template <class Rule>
void launch_join(const ReduceLaunch& launch, Stream stream) {
  const int lane_bits = ceil_log2(smaller(launch.job.width, kMaxLanes));
  const auto slices = static_cast<uint32_t>(ceil_div(launch.job.width, kMaxLanes));
  launch_pdl(join_kernel<Rule>,
             int64_t{slices} * ceil_div(launch.plan.tiles.divisor, kSegmentThreads >> lane_bits),
             kSegmentThreads, stream, launch, lane_bits, slices);
}

}  // namespace
}  // namespace gpuops::kernels
