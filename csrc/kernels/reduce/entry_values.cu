// A value for each entry, or for each of its heads. plan/reduce/segment_launch.h has the design.
#include "kernels/reduce/entry_tile.cuh"

namespace gpuops::kernels {
namespace {

using EntryLaunch = SegmentLaunch<EntryJob>;

__global__ void __launch_bounds__(kSegmentThreads)
    groups_kernel(const __grid_constant__ EntryLaunch launch) {
  __shared__ StagedEntries staged;
  const EntryTile tile(launch);
  tile.stage(staged, launch.job, WeightRows::kNone);
  for (uint32_t e = threadIdx.x; e < tile.length; e += kSegmentThreads)
    reinterpret_cast<uint32_t*>(launch.job.result)[tile.first_entry + e] = staged.groups[e];
}

// A sub-warp takes one head of a batch of neighbouring entries.
template <EntryValue E, class T, int Count>
__global__ void __launch_bounds__(kSegmentThreads, 3)
    dots_kernel(const __grid_constant__ EntryLaunch launch) {
  using Acc = AccOf<T>;
  using Term = EntryTerm<E, T, DeviceMath<Acc>, Acc>;
  constexpr int kBatch = Term::kOwnsTwo ? 2 : sizeof(Acc) == 8 ? 4 : 8;
  __shared__ StagedEntries staged;
  const EntryJob& job = launch.job;
  const SegmentPlan& plan = launch.plan;
  const EntryTile tile(launch);
  tile.stage(staged, job);
  const uint32_t heads = plan.heads.divisor, per_head = plan.per_head.divisor;
  const uint32_t batches = ceil_div(tile.length, kBatch), group_count = job.entries.groups.count;
#pragma unroll 1
  for (uint32_t first = 0; first < batches * heads; first += plan.subwarps) {
    const uint32_t batch = plan.heads.divide(first + tile.subwarp);
    const uint32_t head = first + tile.subwarp - batch * heads;
    const uint32_t start = smaller(batch, batches - 1) * kBatch;
    const int32_t* const rows = staged.rows + start;
    const uint32_t* const groups = staged.groups + start;
    Acc weights[kBatch] = {}, sums[kBatch] = {};
    if constexpr (E == EntryValue::kWinnersDot)
      load_weights<T>(weights, job.weights, job.weights.rows, staged.weight_rows + start, head);
#pragma unroll 1
    for (uint32_t vector = tile.lane; vector < per_head && batch < batches;
         vector += plan.lanes.divisor) {
      const int64_t column = int64_t{head * per_head + vector} * Count;
      const DenseRows table = from_column<T>(job.gathered[0], column);
      const DenseRows own_rows[] = {from_column<typename Term::Own>(job.own[0], column),
                                    from_column<typename Term::Own>(job.own[1], column)};
      const auto load_own = [&](int b) {
        Pack<Held<typename Term::Own, Count>, 2> own;
        own.at[0].load(own_rows[0], groups[b], groups[b] < group_count);
        own.at[1].load(own_rows[1], groups[b], groups[b] < group_count && Term::kOwnsTwo);
        return own;
      };
      Held<T, Count> gathered[kBatch];
#pragma unroll
      for (int b = 0; b < kBatch; ++b) gathered[b].load(table, rows[b], rows[b] >= 0);
      // Few batches have a third group, so only two of the groups' rows are in flight.
      auto own = load_own(0);
      const auto last = load_own(kBatch - 1);
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        if (b > 0 && groups[b] == groups[kBatch - 1]) own = last;
        if (b > 0 && groups[b] != groups[kBatch - 1] && groups[b] != groups[b - 1])
          own = load_own(b);
#pragma unroll
        for (int i = 0; i < Count; ++i)
          sums[b] += Term::of(gathered[b].at(i), 0, own.at[0].at(i), own.at[1].at(i),
                              weights[b] * job.sign);
      }
    }
    sum_in_subwarps<kSegmentThreads>(sums, plan.lanes.divisor, [&](int b, Acc dot) {
      const int32_t weight_row = staged.weight_rows[start + b];
      if (batch >= batches || weight_row < 0) return;
      if (rows[b] < 0 || groups[b] >= group_count) {
        dot = 0;
      } else {
        dot *=
            E == EntryValue::kDot && job.own[1].data ? *job.own[1].at<Acc>(groups[b], 0) : job.sign;
      }
      const int64_t at = int64_t{weight_row} * heads + head;
      if (job.weights.are_float32) {
        reinterpret_cast<float*>(job.result)[at] = static_cast<float>(dot);
      } else {
        reinterpret_cast<T*>(job.result)[at] = narrow<T>(dot);
      }
    });
  }
}

}  // namespace

void compute_entries(const EntryJob& job, const SegmentPlan& plan, char* workspace, Stream stream) {
  with_float_type(job.dtype, [&](auto value) {
    using T = decltype(value);
    with_vector<T, false>(plan.vector, [&](auto count) {
      constexpr int kCount = decltype(count)::value;
      launch_pdl(job.value == EntryValue::kGroup ? groups_kernel
                 : job.value == EntryValue::kDot ? dots_kernel<EntryValue::kDot, T, kCount>
                                                 : dots_kernel<EntryValue::kWinnersDot, T, kCount>,
                 plan.blocks(), kSegmentThreads, stream, EntryLaunch{job, plan, workspace});
    });
  });
}

}  // namespace gpuops::kernels
