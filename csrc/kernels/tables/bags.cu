// Bags from many tables, straight into their columns of the result, and their weights' gradient.
#include "base/word.h"
#include "kernels/common/group.cuh"
#include "kernels/common/pdl.h"
#include "kernels/launch.h"
#include "kernels/tables/ids.cuh"

namespace gpuops::kernels {
namespace {

// Rows that a thread has in flight.
constexpr int kBatch = 4;

// A thread takes one vector of one sample. A table of width 0 still gets one, to check its ids.
template <int Count>
GPUOPS_HOST_DEVICE uint32_t first_vector(const TableBatch<Table>& tables, uint32_t f) {
  return (tables.at[f].column - tables.at[0].column) / Count + tables.at[f].empty_before;
}

template <class T, int Count>
__global__ void __launch_bounds__(kTableThreads)
    bags_kernel(const __grid_constant__ BagsJob job,
                const __grid_constant__ TableBatch<Table> tables, uint32_t vectors) {
  using Acc = AccOf<T>;
  using Values = Pack<T, Count>;
  const auto [sample, vector] = divide(int64_t{blockIdx.x} * kTableThreads + threadIdx.x, vectors);
  const uint32_t f = last_at_most(tables.count, vector,
                                  [&](uint32_t each) { return first_vector<Count>(tables, each); });
  const Table table = tables.at[f];
  const uint32_t column = (vector - first_vector<Count>(tables, f)) * Count;
  pdl_wait();
  if (sample >= job.batch) return;
  const int64_t group = int64_t{tables.first + f} * job.batch + sample;
  const int64_t start = job.groups.start(group), end = job.groups.end(group);
  if (!job.groups.allows(group, start, end)) return report_bad_offset(job.groups, group);

  Acc sums[Count] = {};
#pragma unroll 1
  for (int64_t first = start; first < end; first += kBatch) {
    int64_t ids[kBatch];
    load_indices(
        ids, job.ids.indices, [&](int b) { return first + b < end; },
        [&](int b) { return (first + b) * job.ids.stride; });
    BitsOf<Values> rows[kBatch] = {};
    Acc weights[kBatch] = {};
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      if (first + b >= end || !names_row(ids[b], table.count) || table.width == 0) continue;
      rows[b] = *reinterpret_cast<const BitsOf<Values>*>(table.rows.at<T>(ids[b], column));
      const DenseRows& given = job.weights.rows;
      weights[b] = !given.data               ? Acc{1}
                   : job.weights.are_float32 ? Acc(*given.at<float>(first + b))
                                             : widen(*given.at<T>(first + b));
    }
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      if (first + b < end && !names_row(ids[b], table.count))
        return report_bad_id(job.ids.indices.op, tables.first + f, ids[b], table.count);
      const Values row = bit_cast<Values>(rows[b]);
#pragma unroll
      for (int i = 0; i < Count; ++i) sums[i] += weights[b] * widen(row.at[i]);
    }
  }
  if (table.width == 0) return;
  const Acc length = job.divides ? larger(end - start, 1) : 1;
  Values bag;
#pragma unroll
  for (int i = 0; i < Count; ++i) bag.at[i] = narrow<T>(sums[i] / length);
  *reinterpret_cast<Values*>(job.result +
                             (sample * job.width + table.column + column) * sizeof(T)) = bag;
}

constexpr int kDotLanes = 8;

template <class T>
__global__ void __launch_bounds__(kTableThreads)
    bag_dots_kernel(const __grid_constant__ BagDotsJob job,
                    const __grid_constant__ TableBatch<Table> tables) {
  using Acc = AccOf<T>;
  const int64_t entry = (int64_t{blockIdx.x} * kTableThreads + threadIdx.x) / kDotLanes;
  pdl_wait();
  const uint32_t group = entry < job.groups.rows() ? job.entry_groups[entry] : job.groups.count;
  const uint32_t f = group / job.batch - tables.first;
  Acc sum[1] = {};
  if (f < tables.count) {
    const Table table = tables.at[f];
    const int64_t id = job.ids.index_at(entry);
    if (!names_row(id, table.count))
      report_bad_id(job.ids.indices.op, tables.first + f, id, table.count);
    const uint32_t width = names_row(id, table.count) ? table.width : 0;
    for (uint32_t column = threadIdx.x % kDotLanes; column < width; column += kDotLanes) {
      sum[0] += widen(*table.rows.at<T>(id, column)) *
                widen(*job.gradient.at<T>(group % job.batch, table.column + column));
    }
  }
  sum_in_subwarps<kTableThreads>(sum, kDotLanes, [&](int, Acc dot) {
    if (f < tables.count) reinterpret_cast<Acc*>(job.result)[entry] = dot;
  });
}

template <class T, int Count>
void launch_bags(const BagsJob& job, TableBatch<Table> tables, Stream stream) {
  uint32_t empty = 0, vectors = 0;
  for (Table* table = tables.at; table < tables.at + tables.count; ++table) {
    table->empty_before = empty;
    empty += table->width == 0, vectors += larger(table->width / Count, 1u);
  }
  launch_pdl(bags_kernel<T, Count>, ceil_div(int64_t{job.batch} * vectors, kTableThreads),
             kTableThreads, stream, job, tables, vectors);
}

}  // namespace

void sum_bags(const BagsJob& job, Stream stream) {
  uint64_t bits = address_of(job.result);
  for (int64_t f = 0; f < job.table_count; ++f)
    bits |= alignment_bits(job.tables[f].rows, job.tables[f].width, job.dtype);
  with_float_type(job.dtype, [&](auto value) {
    using T = decltype(value);
    for_each_batch(job.tables, job.table_count, [&](const TableBatch<Table>& tables) {
      values_per_thread(job.dtype, bits) > 1
          ? launch_bags<T, kWidestWord / sizeof(T)>(job, tables, stream)
          : launch_bags<T, 1>(job, tables, stream);
    });
  });
}

void dot_bags(const BagDotsJob& job, Stream stream) {
  with_float_type(job.dtype, [&](auto value) {
    for_each_batch(job.tables, job.table_count, [&](const TableBatch<Table>& tables) {
      launch_pdl(bag_dots_kernel<decltype(value)>,
                 ceil_div(job.groups.rows() * kDotLanes, kTableThreads), kTableThreads, stream, job,
                 tables);
    });
  });
}

}  // namespace gpuops::kernels
