// How a GPU works on many tables.
#pragma once

#include <algorithm>

#include "plan/chip.h"
#include "plan/tables/bags.h"
#include "plan/tables/row_sums.h"

namespace gpuops {

// Descriptions of tables travel in a kernel's arguments, which a captured graph keeps.
template <class Description>
struct TableBatch {
  static constexpr uint32_t kCapacity = (kPortableTableBytes - 16) / sizeof(Description);
  uint32_t first, count;
  Description at[kCapacity];
};

template <class Description, class Visit>
void for_each_batch(const Description* tables, int64_t count, Visit visit) {
  TableBatch<Description> batch;
  for (batch.first = 0; batch.first < count; batch.first += batch.count) {
    batch.count = smaller(count - batch.first, batch.kCapacity);
    std::copy_n(tables + batch.first, batch.count, batch.at);
    visit(batch);
  }
}

// A thread takes a whole word of each row if all allow it, and otherwise one value.
inline int values_per_thread(DType dtype, uint64_t addresses_and_bytes) {
  return widest_word(addresses_and_bytes) == kWidestWord ? kWidestWord / bytes_of(dtype) : 1;
}

inline uint64_t alignment_bits(const DenseRows& rows, uint32_t width, DType dtype) {
  return address_of(rows.data) | rows.pitch | uint64_t{width} * bytes_of(dtype);
}

// A block finds the runs that start among its sorted positions, and a sub-warp sums each. A first
// kernel has summed every aligned stretch of positions that lies within one run, so a hot row takes
// its owner only one addition for each stretch.
constexpr int kTableThreads = 256, kPositionsPerBlock = 64;

struct TableSumPlan {
  int vector;
  uint32_t lanes, widest, stretch, stretches;
  int64_t workspace_bytes;
};

inline TableSumPlan plan_table_sums(const TableSumJob& job) {
  constexpr int64_t kMaxLanes = 32, kMinStretch = 64, kMaxWorkspaceBytes = 64 << 20;
  TableSumPlan plan{};
  uint64_t bits = 0;
  for (const SummedTable* table = job.tables; table < job.tables + job.table_count; ++table) {
    if (table->rows == 0) continue;
    bits |= alignment_bits(table->terms, table->width, job.dtype) | address_of(table->target) |
            address_of(table->states[0]) | address_of(table->states[1]);
    plan.widest = larger(plan.widest, table->width);
  }
  plan.vector = values_per_thread(job.dtype, bits);
  plan.lanes = smaller(int64_t{1} << ceil_log2(plan.widest / plan.vector), kMaxLanes);
  const int64_t row_bytes = int64_t{plan.widest} * bytes_of(accumulator_of(job.dtype));
  plan.stretch = std::clamp<int64_t>(ceil_div(job.count * row_bytes, kMaxWorkspaceBytes),
                                     kMinStretch, kInt32Bound / 2);
  plan.stretches = job.count / plan.stretch;
  plan.workspace_bytes = plan.stretches * row_bytes;
  return plan;
}

}  // namespace gpuops
