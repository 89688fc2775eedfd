// A value or a row for each entry. plan/reduce/segment_launch.h has the design.
#include "kernels/reduce/entry_tile.cuh"

namespace gpuops::kernels {
namespace {

using EntryLaunch = SegmentLaunch<EntryJob>;

// Entries that a thread has in flight.
constexpr int kBatch = 4;

// Count columns of an entry's operands. Where it has none they are zeros, and so is its value.
template <EntryValue E, class T, int Count>
struct EntryOperands {
  using Term = EntryTerm<E, T, DeviceMath<AccOf<T>>, AccOf<T>>;
  Held<T, Count> gathered[2];
  Held<typename Term::Own, Count> own[2];

  GPUOPS_DEVICE void load(const EntryJob& job, int32_t row, uint32_t group, int64_t column) {
    const bool exists = row >= 0 && group < job.entries.groups.count;
    gathered[0].load(job.gathered[0], row, exists, column);
    gathered[1].load(job.gathered[1], row, exists && Term::kGathersTwo, column);
    own[0].load(job.own[0], group, exists, column);
    own[1].load(job.own[1], group, exists && Term::kOwnsTwo, column);
  }

  GPUOPS_DEVICE AccOf<T> value(int i, AccOf<T> weight) const {
    return Term::of(gathered[0].at(i), gathered[1].at(i), own[0].at(i), own[1].at(i), weight);
  }
};

__global__ void __launch_bounds__(kSegmentThreads)
    groups_kernel(const __grid_constant__ EntryLaunch launch) {
  __shared__ StagedEntries staged;
  const EntryTile tile(launch);
  tile.stage(staged, launch.job, Slots::kNone);
  for (uint32_t e = threadIdx.x; e < tile.length; e += kSegmentThreads)
    reinterpret_cast<uint32_t*>(launch.job.result)[tile.first_entry + e] = staged.groups[e];
}

template <EntryValue E, class T, int Count>
__global__ void __launch_bounds__(kSegmentThreads)
    rows_kernel(const __grid_constant__ EntryLaunch launch) {
  __shared__ StagedEntries staged;
  const EntryJob& job = launch.job;
  const EntryTile tile(launch);
  tile.stage(staged, job, Slots::kAsRows);
  const uint32_t teams = launch.plan.teams;
  const int64_t column = int64_t{tile.slice * launch.plan.lanes.divisor + tile.lane} * Count;
  if (tile.team >= teams || column >= job.width) return;
#pragma unroll 1
  for (uint32_t first = tile.team; first < tile.length; first += kBatch * teams) {
    EntryOperands<E, T, Count> operands[kBatch];
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      const uint32_t e = smaller(first + b * teams, tile.length - 1);
      operands[b].load(job, staged.rows[e], staged.groups[e], column);
    }
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      const uint32_t e = first + b * teams;
      if (e >= tile.length || staged.rows[e] < 0) continue;
      Pack<T, Count> values;
#pragma unroll
      for (int i = 0; i < Count; ++i) values.at[i] = narrow<T>(operands[b].value(i, 1));
      *reinterpret_cast<Pack<T, Count>*>(reinterpret_cast<T*>(job.result) +
                                         staged.rows[e] * job.width + column) = values;
    }
  }
}

// A team takes one head of one entry.
template <EntryValue E, class T, int Count>
__global__ void __launch_bounds__(kSegmentThreads, 3)
    dots_kernel(const __grid_constant__ EntryLaunch launch) {
  using Acc = AccOf<T>;
  constexpr int kHeld = sizeof(Acc) == 8 || E == EntryValue::kWinnersDot ? kBatch / 2 : kBatch;
  __shared__ StagedEntries staged;
  const EntryJob& job = launch.job;
  const SegmentPlan& plan = launch.plan;
  const EntryTile tile(launch);
  tile.stage(staged, job);
  const uint32_t dots = tile.length * plan.heads.divisor, per_head = plan.per_head.divisor;
#pragma unroll 1
  for (uint32_t first = 0; first < dots; first += kHeld * plan.teams) {
    int32_t rows[kHeld], slots[kHeld];
    uint32_t groups[kHeld], heads[kHeld];
#pragma unroll
    for (int b = 0; b < kHeld; ++b) {
      const uint32_t dot = first + b * plan.teams + tile.team;
      const uint32_t e = plan.heads.divide(smaller(dot, dots - 1));
      heads[b] = dot - e * plan.heads.divisor, groups[b] = staged.groups[e];
      rows[b] = dot < dots && groups[b] < job.entries.groups.count ? staged.rows[e] : -1;
      slots[b] = dot < dots ? staged.slots[e] : -1;
    }
    Acc weights[kHeld] = {}, sums[kHeld] = {};
    if constexpr (E == EntryValue::kWinnersDot) {
      load_weights<T>(
          weights, job.weights, job.weights.rows, [&](int b) { return slots[b]; },
          [&](int b) { return heads[b]; });
    }
#pragma unroll 1
    for (uint32_t vector = tile.lane; vector < per_head; vector += plan.lanes.divisor) {
      EntryOperands<E, T, Count> operands[kHeld];
#pragma unroll
      for (int b = 0; b < kHeld; ++b)
        operands[b].load(job, rows[b], groups[b], int64_t{heads[b] * per_head + vector} * Count);
#pragma unroll
      for (int i = 0; i < kHeld * Count; ++i)
        sums[i / Count] += operands[i / Count].value(i % Count, weights[i / Count] * job.sign);
    }
    sum_in_teams<kSegmentThreads>(sums, plan.lanes.divisor);
#pragma unroll
    for (int b = 0; b < kHeld; ++b) {
      if (tile.lane > 0 || slots[b] < 0) continue;
      const bool is_scaled = E == EntryValue::kDot && job.own[1].data && rows[b] >= 0;
      const Acc dot = sums[b] * (is_scaled ? *job.own[1].at<Acc>(groups[b], 0) : job.sign);
      const int64_t at = int64_t{slots[b]} * plan.heads.divisor + heads[b];
      if (job.weights.are_float32) {
        reinterpret_cast<float*>(job.result)[at] = static_cast<float>(dot);
      } else {
        reinterpret_cast<T*>(job.result)[at] = narrow<T>(dot);
      }
    }
  }
}

template <class T, int Count>
auto kernel_of(EntryValue value) {
  switch (value) {
    case EntryValue::kDot:
      return dots_kernel<EntryValue::kDot, T, Count>;
    case EntryValue::kWinnersDot:
      return dots_kernel<EntryValue::kWinnersDot, T, Count>;
    case EntryValue::kSoftmax:
      return rows_kernel<EntryValue::kSoftmax, T, Count>;
    case EntryValue::kSoftmaxGradient:
      return rows_kernel<EntryValue::kSoftmaxGradient, T, Count>;
    case EntryValue::kGroup:
      break;
  }
  return groups_kernel;
}

}  // namespace

void compute_entries(const EntryJob& job, const SegmentPlan& plan, char* workspace, Stream stream) {
  with_float_type(job.dtype, [&](auto value) {
    using T = decltype(value);
    with_vector<T, false>(plan.vector, [&](auto count) {
      launch_pdl(kernel_of<T, decltype(count)::value>(job.value), plan.blocks(), kSegmentThreads,
                 stream, EntryLaunch{job, plan, workspace});
    });
  });
}

}  // namespace gpuops::kernels
