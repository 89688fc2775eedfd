// A tile of entries, staged in shared memory. plan/reduce/segment_launch.h has the design.
#pragma once

#include "base/word.h"
#include "kernels/common/block.cuh"
#include "kernels/common/indices.cuh"
#include "kernels/common/math.cuh"
#include "kernels/common/pdl.h"
#include "kernels/launch.h"
#include "plan/reduce/reducer.h"

namespace gpuops::kernels {
namespace {

template <class Job>
struct SegmentLaunch {
  Job job;
  SegmentPlan plan;
  char* workspace;

  GPUOPS_DEVICE TileStart start_of(uint32_t tile) const {
    if (tile == 0) return {};
    if (tile < plan.tiles.divisor) return reinterpret_cast<const TileStart*>(workspace)[tile];
    return {static_cast<uint32_t>(job.entries.groups.count),
            static_cast<uint32_t>(job.entries.count())};
  }
};

// Past the tile's end, there are no rows, and the group is the next tile's first.
struct alignas(kWidestWord) StagedEntries {
  int32_t rows[kMostTileSteps], slots[kMostTileSteps];  // -1 for none
  uint32_t groups[kMostTileSteps + 1];
};

// What a block and each of its threads take. Whatever the offsets are, it stays within the entries
// and the groups.
struct EntryTile {
  uint32_t number, slice, team, lane;
  uint32_t first_group, end_group;  // those that end in it
  uint32_t first_entry, length;

  template <class Job>
  GPUOPS_DEVICE explicit EntryTile(const SegmentLaunch<Job>& launch) {
    const SegmentPlan& plan = launch.plan;
    slice = plan.tiles.divide(blockIdx.x), number = blockIdx.x - slice * plan.tiles.divisor;
    team = plan.lanes.divide(threadIdx.x), lane = threadIdx.x - team * plan.lanes.divisor;
    pdl_wait();
    const TileStart from = launch.start_of(number), to = launch.start_of(number + 1);
    first_group = from.group, end_group = larger(from.group, to.group), first_entry = from.entry;
    length = smaller(larger(to.entry, from.entry) - from.entry, plan.steps);
  }

  // Every thread of the block must call it. It checks the tile's offsets and indices.
  GPUOPS_DEVICE void stage(StagedEntries& staged, const Entries& entries) const {
    using Counts = Pack<uint32_t, kStagedPerThread / 2>;
    Counts* const own = reinterpret_cast<Counts*>(staged.groups) + 2 * threadIdx.x;
    own[0] = own[1] = {};
    __syncthreads();
    for (uint32_t g = first_group + threadIdx.x; g < end_group; g += kSegmentThreads) {
      const int64_t start = entries.groups.start(g), end = entries.groups.end(g);
      if (!entries.groups.allows(start, end)) {
        report_bad_offset(entries.groups, g);
      } else if (static_cast<uint64_t>(end - first_entry) < kMostTileSteps) {
        atomicAdd(&staged.groups[end - first_entry], 1u);
      }
    }
    stage_picks(staged.rows, entries.rows, smaller(entries.in_groups(), first_entry + length));
    stage_picks(staged.slots, entries.slots, first_entry + length);
    __syncthreads();

    // An entry's group follows from the number of groups that have ended before it.
    Counts ended[2] = {own[0], own[1]};
    uint32_t total = 0;
#pragma unroll
    for (int i = 0; i < kStagedPerThread; ++i)
      ended[i / 4].at[i % 4] = total += ended[i / 4].at[i % 4];
    const uint32_t before = first_group + exclusive_prefix_sum<kSegmentThreads>(total);
#pragma unroll
    for (int i = 0; i < kStagedPerThread; ++i) ended[i / 4].at[i % 4] += before;
    own[0] = ended[0], own[1] = ended[1];
    if (threadIdx.x == 0) staged.groups[kMostTileSteps] = end_group;
    __syncthreads();
  }

 private:
  GPUOPS_DEVICE void stage_picks(int32_t* picks, const RowPicker& picker, int64_t end) const {
    const int64_t first = first_entry + threadIdx.x, stride = picker.stride;
    const auto has = [=](int i) { return first + i * kSegmentThreads < end; };
    int64_t index[kStagedPerThread];
    if (picker.has_index()) {
      load_indices(index, picker.indices, has,
                   [=](int i) { return (first + i * kSegmentThreads) * stride; });
    }
    RowFinder finder(picker.indices);
#pragma unroll
    for (int i = 0; i < kStagedPerThread; ++i) {
      picks[threadIdx.x + i * kSegmentThreads] = !has(i)              ? -1
                                                 : picker.has_index() ? finder.row_of(index[i])
                                                                      : first + i * kSegmentThreads;
    }
    finder.finish();
  }
};

// The rows from `column` on. A loop that is given this finds an address with one multiplication.
template <class T>
GPUOPS_DEVICE DenseRows from_column(DenseRows rows, int64_t column) {
  rows.data += column * sizeof(T);
  return {opaque(rows.data), rows.pitch};
}

// Count values of a row while they load, or zeros.
template <class T, int Count>
struct Held {
  BitsOf<Pack<T, Count>> bits = {};

  GPUOPS_DEVICE void load(const DenseRows& rows, uint32_t row, bool exists, int64_t column = 0) {
    if (exists) bits = *reinterpret_cast<const decltype(bits)*>(rows.at<T>(row, column));
  }

  GPUOPS_DEVICE AccOf<T> at(int i) const { return widen(bit_cast<Pack<T, Count>>(bits).at[i]); }
};

// The branches stay outside the loops, so that the loads overlap.
template <class T, int Count, class Slot, class Head>
GPUOPS_DEVICE void load_weights(AccOf<T> (&loaded)[Count], const EntryWeights& weights,
                                const DenseRows& rows, Slot slot, Head head) {
  const auto load = [&](auto type) {
    Held<decltype(type), 1> held[Count];
#pragma unroll
    for (int b = 0; b < Count; ++b) held[b].load(rows, slot(b), slot(b) >= 0, head(b));
#pragma unroll
    for (int b = 0; b < Count; ++b) loaded[b] = held[b].at(0);
  };
  if (!weights.rows.data) {
#pragma unroll
    for (int b = 0; b < Count; ++b) loaded[b] = 1;
  } else if (std::is_same_v<T, float> || weights.are_float32) {
    load(float{});
  } else {
    load(T{});
  }
}

// Calls visit(integral_constant) with the plan's vector.
template <class T, bool EveryWidth,
          int Count = kWidestWord / sizeof(std::conditional_t<EveryWidth, T, AccOf<T>>),
          class Visit>
void with_vector(int vector, Visit&& visit) {
  if constexpr (Count > 1) {
    if (vector < Count)
      return with_vector<T, EveryWidth, EveryWidth ? Count / 2 : 1>(vector, visit);
  }
  visit(std::integral_constant<int, Count>{});
}

}  // namespace
}  // namespace gpuops::kernels
