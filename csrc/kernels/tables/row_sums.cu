// The keys and the sums of many tables' terms. plan/tables/launch.h has the design.
#include "base/word.h"
#include "kernels/common/block.cuh"
#include "kernels/common/math.cuh"
#include "kernels/common/pdl.h"
#include "kernels/launch.h"
#include "kernels/tables/ids.cuh"
#include "plan/tables/optimizer_math.h"

namespace gpuops::kernels {
namespace {

// Terms that a thread has in flight.
constexpr int kBatch = 4;

__global__ void __launch_bounds__(kTableThreads)
    stage_kernel(const __grid_constant__ TableBatch<SummedTable> tables, SummedTable* staged) {
  pdl_wait();
  if (threadIdx.x < tables.count) staged[tables.first + threadIdx.x] = tables.at[threadIdx.x];
}

__global__ void __launch_bounds__(kTableThreads)
    table_keys_kernel(const __grid_constant__ TableSortJob job, int32_t* keys) {
  const uint32_t entry = blockIdx.x * kTableThreads + threadIdx.x;
  pdl_wait();
  if (entry >= job.count) return;
  const uint32_t label = job.labels ? job.labels[entry] : entry;
  const uint32_t f = table_of_label(job.tables, job.table_count, label);
  const SummedTable& table = job.tables[f];
  const int64_t id = table.ids ? table.ids[label - table.first_label] : job.ids.index_at(entry);
  keys[entry] = names_row(id, table.rows) ? static_cast<int32_t>(table.first_key + id) : -1;
  if (table.rows > 0 && !names_row(id, table.rows))
    report_bad_id(job.ids.indices.op, f, id, table.rows);
}

struct SumLaunch : TableSumJob {
  TableSumPlan plan;
  char* partials;  // [stretches, widest]
};

// One vector of one row's sum.
template <class T, int Count>
struct ColumnSum {
  using Acc = AccOf<T>;
  using Values = Pack<T, Count>;
  const SumLaunch& job;
  const SummedTable& table;
  const uint32_t column;
  Acc sums[Count] = {};

  GPUOPS_DEVICE Acc* partial(uint32_t stretch) const {
    return reinterpret_cast<Acc*>(job.partials) + int64_t{stretch} * job.plan.widest + column;
  }

  GPUOPS_DEVICE void add_terms(uint32_t first, uint32_t end) {
    const DenseRows terms = table.terms;
    const uint32_t first_label = table.first_label;
#pragma unroll 1
    for (; first < end; first += kBatch) {
      BitsOf<Values> rows[kBatch] = {};
      Acc factors[kBatch] = {};
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        if (first + b >= end) continue;
        const int32_t entry = job.order[first + b];
        const uint32_t row = (job.labels ? job.labels[entry] : entry) - first_label;
        rows[b] = *reinterpret_cast<const BitsOf<Values>*>(terms.at<T>(row, column));
        factors[b] = job.factors ? reinterpret_cast<const Acc*>(job.factors)[entry] : 1;
      }
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        const Values row = bit_cast<Values>(rows[b]);
#pragma unroll
        for (int i = 0; i < Count; ++i) sums[i] += factors[b] * widen(row.at[i]);
      }
    }
  }

  GPUOPS_DEVICE void add_run(uint32_t first, uint32_t end) {
    const uint32_t length = job.plan.stretch, from = ceil_div(first, length), to = end / length;
    add_terms(first, from < to ? from * length : end);
    if (from >= to) return;
#pragma unroll 4
    for (uint32_t stretch = from; stretch < to; ++stretch) {
#pragma unroll
      for (int i = 0; i < Count; ++i) sums[i] += partial(stretch)[i];
    }
    add_terms(to * length, end);
  }

  GPUOPS_DEVICE Values& in(char* tensor, int64_t row) const {
    return *reinterpret_cast<Values*>(tensor + (row * table.width + column) * sizeof(T));
  }

  GPUOPS_DEVICE void store(int64_t row) const {
    Values rounded;
#pragma unroll
    for (int i = 0; i < Count; ++i) rounded.at[i] = narrow<T>(sums[i]);
    in(table.target, row) = rounded;
  }

  GPUOPS_DEVICE void update(int64_t row, Acc row_sum) const {
    const Optimizer<T, DeviceMath<Acc>, Acc> optimizer(job.update, table.rate);
    const int states = optimizer.states();
    Values parameter = in(table.target, row);
    Values first = states > 0 ? in(table.states[0], row) : Values{};
    Values second = states > 1 ? in(table.states[1], row) : Values{};
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      Acc wide[] = {widen(parameter.at[i]), states ? widen(first.at[i]) : row_sum,
                    widen(second.at[i])};
      optimizer.step(sums[i], wide[0], wide[1], wide[2]);
      parameter.at[i] = narrow<T>(wide[0]);
      first.at[i] = narrow<T>(wide[1]), second.at[i] = narrow<T>(wide[2]);
    }
    in(table.target, row) = parameter;
    if (states > 0) in(table.states[0], row) = first;
    if (states > 1) in(table.states[1], row) = second;
  }
};

template <class T, int Count>
__global__ void __launch_bounds__(kTableThreads)
    stretches_kernel(const __grid_constant__ SumLaunch job) {
  const auto [stretch, lane] =
      divide(int64_t{blockIdx.x} * kTableThreads + threadIdx.x, job.plan.lanes);
  pdl_wait();
  if (stretch >= job.plan.stretches) return;
  const uint32_t first = stretch * job.plan.stretch, end = first + job.plan.stretch;
  const uint32_t key = job.keys[first];
  if (key == job.key_count || job.keys[first] != job.keys[end - 1]) return;
  const SummedTable& table = job.tables[table_of_key(job.tables, job.table_count, key)];
  for (uint32_t column = lane * Count; column < table.width; column += job.plan.lanes * Count) {
    ColumnSum<T, Count> sum{job, table, column};
    sum.add_terms(first, end);
#pragma unroll
    for (int i = 0; i < Count; ++i) sum.partial(stretch)[i] = sum.sums[i];
  }
}

struct Run {
  uint32_t first, end, table, row;
};

// Lists the runs that start among the block's positions, and returns their number.
GPUOPS_DEVICE uint32_t find_runs(Run (&runs)[kPositionsPerBlock], const SumLaunch& job) {
  __shared__ uint32_t count;
  const uint32_t position = blockIdx.x * kPositionsPerBlock + threadIdx.x;
  const bool exists = threadIdx.x < kPositionsPerBlock && position < job.count;
  const int32_t* const keys = job.keys + position;
  const uint32_t key = exists ? keys[0] : job.key_count;
  const bool starts = key != job.key_count && (position == 0 || keys[-1] != keys[0]);
  const uint32_t before = exclusive_prefix_sum<kTableThreads>(starts);
  if (threadIdx.x == kTableThreads - 1) count = before;
  if (starts) {
    // Most runs are short, so the search first finds its own bound.
    uint32_t bound = 1;
    const uint32_t left = job.count - position;
    while (bound < left && keys[bound] == keys[0]) bound *= 2;
    const uint32_t last =
        last_at_most(smaller(bound, left), key, [keys](uint32_t i) { return uint32_t(keys[i]); });
    const uint32_t f = table_of_key(job.tables, job.table_count, key);
    runs[before] = {position, position + last + 1, f, key - job.tables[f].first_key};
  }
  __syncthreads();
  return count;
}

template <class T, int Count>
__global__ void __launch_bounds__(kTableThreads)
    runs_kernel(const __grid_constant__ SumLaunch job) {
  using Acc = AccOf<T>;
  __shared__ Run runs[kPositionsPerBlock];
  __shared__ Acc row_sums[kTableThreads];
  const uint32_t lanes = job.plan.lanes, subwarp = threadIdx.x / lanes, lane = threadIdx.x % lanes;
  const RowRule rule = job.update.rule;
  pdl_wait();
  const uint32_t count = find_runs(runs, job);
#pragma unroll 1
  for (uint32_t first = 0; first < count; first += kTableThreads / lanes) {
    const bool has_run = first + subwarp < count;
    const Run run = runs[has_run ? first + subwarp : 0];
    const SummedTable& table = job.tables[run.table];
    const auto for_each_vector = [&](auto take) {
      for (uint32_t column = lane * Count; has_run && column < table.width;
           column += lanes * Count) {
        ColumnSum<T, Count> sum{job, table, column};
        sum.add_run(run.first, run.end);
        take(sum);
      }
    };

    // No value can move before the whole row's squares are known, so its terms are summed twice.
    if (rule == RowRule::kRowwiseAdagrad) {
      Acc squares[1] = {};
      for_each_vector([&](const auto& sum) {
        for (const Acc each : sum.sums) squares[0] += each * each;
      });
      __syncthreads();  // the last round may still be reading row_sums
      sum_in_subwarps<kTableThreads>(squares, lanes, [&](int, Acc all) {
        if (has_run && table.width > 0)
          row_sums[subwarp] = reinterpret_cast<Acc*>(table.states[0])[run.row] += all / table.width;
      });
      __syncthreads();
    }

    int64_t row = run.row;
    if (rule == RowRule::kStoreCompact) {
      row = job.runs[run.first] - 1 - table.first_run;
      if (has_run && lane == 0) table.distinct_ids[row] = run.row;
    }
    for_each_vector([&](const auto& sum) {
      if (rule == RowRule::kStore || rule == RowRule::kStoreCompact) return sum.store(row);
      sum.update(row, rule == RowRule::kRowwiseAdagrad ? row_sums[subwarp] : 0);
    });
  }
}

template <class T, int Count>
void launch_sums(const SumLaunch& launch, Stream stream) {
  if (const int64_t threads = int64_t{launch.plan.stretches} * launch.plan.lanes)
    launch_pdl(stretches_kernel<T, Count>, ceil_div(threads, kTableThreads), kTableThreads, stream,
               launch);
  launch_pdl(runs_kernel<T, Count>, ceil_div(launch.count, kPositionsPerBlock), kTableThreads,
             stream, launch);
}

}  // namespace

void stage_tables(const TableEntries& entries, SummedTable* staged, Stream stream) {
  static_assert(TableBatch<SummedTable>::kCapacity <= kTableThreads);
  for_each_batch(entries.tables, entries.table_count, [&](const TableBatch<SummedTable>& tables) {
    launch_pdl(stage_kernel, 1, kTableThreads, stream, tables, staged);
  });
}

void make_table_keys(const TableSortJob& job, int32_t* keys, Stream stream) {
  launch_pdl(table_keys_kernel, ceil_div(job.count, kTableThreads), kTableThreads, stream, job,
             keys);
}

void sum_table_rows(const TableSumJob& job, const TableSumPlan& plan, char* workspace,
                    Stream stream) {
  with_float_type(job.dtype, [&](auto value) {
    using T = decltype(value);
    const SumLaunch launch{job, plan, workspace};
    plan.vector > 1 ? launch_sums<T, kWidestWord / sizeof(T)>(launch, stream)
                    : launch_sums<T, 1>(launch, stream);
  });
}

}  // namespace gpuops::kernels
