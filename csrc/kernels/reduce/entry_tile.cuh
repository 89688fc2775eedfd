// A tile of entries, staged in shared memory. plan/reduce/segment_launch.h has the design.
#pragma once

#include "base/word.h"
#include "kernels/common/block.cuh"
#include "kernels/common/indices.cuh"
#include "kernels/common/math.cuh"
#include "kernels/common/pdl.h"
#include "kernels/common/streaming.cuh"
#include "kernels/reduce/merge_path.cuh"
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

  // A tile's start and its end. Every thread of the block must call it.
  GPUOPS_DEVICE Pack<TileStart, 2> bounds_of(uint32_t tile, uint32_t slice) const {
    if (plan.is_cut_first || plan.tiles.divisor == 1) return {{start_of(tile), start_of(tile + 1)}};
    __shared__ Pack<TileStart, 2> found;
    if (const uint32_t own = tile + threadIdx.x; threadIdx.x < 2) {
      const bool is_known = own == 0 || own == plan.tiles.divisor;
      found.at[threadIdx.x] =
          is_known ? start_of(own) : find_start(job.entries.groups, own * plan.steps);
      // The kernel that joins reads it.
      if (workspace && slice == 0 && threadIdx.x == 0)
        reinterpret_cast<TileStart*>(workspace)[tile] = found.at[0];
    }
    __syncthreads();
    return found;
  }
};

// Past the tile's end, there are no rows, and the group is the next tile's first.
struct alignas(kWidestWord) StagedEntries {
  int32_t rows[kMaxTileSteps];  // -1 for none
  union {
    int32_t weight_rows[kMaxTileSteps];  // likewise
    float weights[kMaxTileSteps];
  };
  uint32_t groups[kMaxTileSteps + 1];
};

// What a kernel wants in StagedEntries::weight_rows.
enum class WeightRows { kNone, kNumbers, kWeights };

// The rows from `column` on. A loop that is given this finds an address with one multiplication.
template <class T>
GPUOPS_DEVICE DenseRows from_column(DenseRows rows, int64_t column) {
  rows.data += column * sizeof(T);
  return {opaque(rows.data), rows.pitch};
}

// Count values of a row while they load, or zeros. Ragged ones need not be aligned together.
template <class T, int Count, bool IsRagged = false>
struct Held {
  BitsOf<Pack<T, Count>> bits = {};

  GPUOPS_DEVICE void load(const DenseRows& rows, uint32_t row, bool exists, int64_t column = 0) {
    if (exists) bits = *reinterpret_cast<const decltype(bits)*>(rows.at<T>(row, column));
  }

  GPUOPS_DEVICE AccOf<T> at(int i) const { return widen(bit_cast<Pack<T, Count>>(bits).at[i]); }
};

template <class T, int Count>
struct Held<T, Count, true> {
  Held<T, 1> each[Count];

  GPUOPS_DEVICE void load(const DenseRows& rows, uint32_t row, bool exists) {
#pragma unroll
    for (int i = 0; i < Count; ++i) each[i].load(rows, row, exists, i);
  }

  GPUOPS_DEVICE AccOf<T> at(int i) const { return each[i].at(0); }
};

template <bool IsRagged, class T, int Count>
GPUOPS_DEVICE void store_result(T* to, const Pack<T, Count>& values) {
  if constexpr (IsRagged) {
#pragma unroll
    for (int i = 0; i < Count; ++i) to[i] = values.at[i];
  } else {
    store_once(to, values);
  }
}

// The branches stay outside the loops, so that the loads overlap.
template <class T, int Count>
GPUOPS_DEVICE void load_weights(AccOf<T> (&loaded)[Count], const EntryWeights& weights,
                                const DenseRows& rows, const int32_t* weight_rows,
                                uint32_t head = 0) {
  const auto load = [&](auto type) {
    Held<decltype(type), 1> held[Count];
#pragma unroll
    for (int b = 0; b < Count; ++b) held[b].load(rows, weight_rows[b], weight_rows[b] >= 0, head);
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

// Picking the rows of the entries that `entry(i)` names takes two steps, so that other loads can
// start in between. Where `has(i)` is false, the row is -1.
template <int Count, class Has, class Entry>
GPUOPS_DEVICE void load_picks(int64_t (&index)[Count], const RowPicker& picker, Has has,
                              Entry entry) {
  if (picker.has_index())
    load_indices(index, picker.indices, has, [&](int i) { return entry(i) * picker.stride; });
}

template <int Count, class Has, class Entry>
GPUOPS_DEVICE void find_picks(int32_t (&rows)[Count], const int64_t (&index)[Count],
                              const RowPicker& picker, Has has, Entry entry) {
  if (!picker.has_index()) {
#pragma unroll
    for (int i = 0; i < Count; ++i) rows[i] = has(i) ? static_cast<int32_t>(entry(i)) : -1;
    return;
  }
  RowFinder finder(picker.indices);
#pragma unroll
  for (int i = 0; i < Count; ++i) rows[i] = has(i) ? finder.row_of(index[i]) : -1;
  finder.finish();
}

// What a block and each of its threads take. Whatever the offsets are, it stays within the entries
// and the groups.
struct EntryTile {
  uint32_t number, slice, subwarp, lane;
  uint32_t first_group, end_group;  // those that end in it
  uint32_t first_entry, length;

  // Every thread of the block must call it.
  template <class Job>
  GPUOPS_DEVICE explicit EntryTile(const SegmentLaunch<Job>& launch) {
    const SegmentPlan& plan = launch.plan;
    slice = plan.tiles.divide(blockIdx.x), number = blockIdx.x - slice * plan.tiles.divisor;
    subwarp = plan.lanes.divide(threadIdx.x), lane = threadIdx.x - subwarp * plan.lanes.divisor;
    pdl_wait();
    const Pack<TileStart, 2> bounds = launch.bounds_of(number, slice);
    const TileStart from = bounds.at[0], to = bounds.at[1];
    first_group = from.group, end_group = larger(from.group, to.group), first_entry = from.entry;
    length = smaller(larger(to.entry, from.entry) - from.entry, plan.steps);
  }

  // Every thread of the block must call it. It checks the tile's offsets and indices. All loads
  // that can be in flight together start before the first is used.
  // Unless null, `is_empty` gets a flag for each group that ends in the tile.
  template <class T = float>
  GPUOPS_DEVICE void stage(StagedEntries& staged, const SegmentOperands& job,
                           WeightRows wanted = WeightRows::kNumbers,
                           bool* is_empty = nullptr) const {
    const Entries& entries = job.entries;
    using Counts = Pack<uint32_t, kStagedPerThread / 2>;
    Counts* const own = reinterpret_cast<Counts*>(staged.groups) + 2 * threadIdx.x;
    own[0] = own[1] = {};
    const int64_t in_groups = entries.in_groups();
    const bool has_weight_rows = wanted != WeightRows::kNone;
    int64_t rows[kStagedPerThread], weight_rows[kStagedPerThread];
    const auto entry = [this](int i) { return int64_t{first_entry} + place(i); };
    const auto is_before = [&](int64_t end) { return [=](int i) { return entry(i) < end; }; };
    const auto is_in_tile = [this](int i) { return place(i) < length; };
    load_picks(rows, entries.rows, is_in_tile, entry);
    if (has_weight_rows) load_picks(weight_rows, entries.weight_rows, is_in_tile, entry);
    __syncthreads();
    stage_ends(staged, entries.groups, is_empty);
    int32_t found[kStagedPerThread];
    find_picks(found, rows, entries.rows, is_before(smaller(in_groups, first_entry + length)),
               entry);
#pragma unroll
    for (int i = 0; i < kStagedPerThread; ++i) staged.rows[place(i)] = found[i];
    if (has_weight_rows) {
      find_picks(found, weight_rows, entries.weight_rows, is_before(first_entry + length), entry);
      AccOf<T> weights[kStagedPerThread];
      if (wanted == WeightRows::kWeights)
        load_weights<T>(weights, job.weights, job.weights.rows, found);
#pragma unroll
      for (int i = 0; i < kStagedPerThread; ++i) {
        if (wanted == WeightRows::kWeights) {
          staged.weights[place(i)] = static_cast<float>(weights[i]);
        } else {
          staged.weight_rows[place(i)] = found[i];
        }
      }
    }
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
    if (threadIdx.x == 0) staged.groups[kMaxTileSteps] = end_group;
    __syncthreads();
  }

 private:
  static GPUOPS_DEVICE uint32_t place(int i) { return threadIdx.x + i * kSegmentThreads; }

  GPUOPS_DEVICE void stage_ends(StagedEntries& staged, const Groups& groups, bool* is_empty) const {
    constexpr int kBatch = 4;
#pragma unroll 1
    for (uint32_t first = first_group + threadIdx.x; first < end_group;
         first += kBatch * kSegmentThreads) {
      // Each group's start, and then its end.
      const auto at = [=](int i) { return int64_t{first} + i / 2 * kSegmentThreads + i % 2 - 1; };
      int64_t bounds[2 * kBatch];
      load_indices(
          bounds, groups.ends, [&](int i) { return at(i) >= 0 && at(i | 1) < end_group; },
          [&](int i) { return at(i) * groups.stride; });
      int64_t bad = -1;
#pragma unroll
      for (int i = 2 * kBatch - 1; i > 0; i -= 2) {
        const int64_t start = bounds[i - 1], end = bounds[i];
        if (at(i) >= end_group) continue;
        if (is_empty && at(i) - first_group < kMaxTileSteps)
          is_empty[at(i) - first_group] = start == end;
        if (!groups.allows(at(i), start, end)) {
          bad = at(i);
        } else if (static_cast<uint64_t>(end - first_entry) < kMaxTileSteps) {
          atomicAdd(&staged.groups[end - first_entry], 1u);
        }
      }
      if (bad >= 0) report_bad_offset(groups, bad);
    }
  }
};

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
