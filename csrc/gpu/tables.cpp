#include "gpu/queue.h"
#include "ops/call.h"
#include "ops/diagnostics.h"

namespace gpuops::gpu {
namespace {

// Points the job at a copy of its tables' descriptions on the device, which the result holds.
at::Tensor stage(TableEntries& entries, const Queue& queue) {
  at::Tensor staged = queue.workspace(entries.table_count * sizeof(SummedTable));
  auto* const tables = reinterpret_cast<SummedTable*>(writable(staged));
  kernels::stage_tables(entries, tables, queue.stream);
  entries.tables = tables;
  return staged;
}

}  // namespace

void run(const BagsJob& job, const Queue& queue) {
  note_kernel("table_bags");
  kernels::sum_bags(job, queue.stream);
}

void run(const BagDotsJob& job, const Queue& queue) {
  note_kernel("table_dots");
  kernels::dot_bags(job, queue.stream);
}

void run(const TableSortJob& given, const Queue& queue) {
  TableSortJob job = given;
  const at::Tensor staged = stage(job, queue), keys = queue.workspace(job.count, at::kInt);
  kernels::make_table_keys(job, keys.mutable_data_ptr<int32_t>(), queue.stream);
  SortJob sort{{readable(keys), job.key_count, false, IndexMode::kPad, job.ids.indices.op},
               job.count,
               sizeof(int32_t),
               reinterpret_cast<char*>(job.order),
               nullptr,
               false};
  sort.sorted_keys = job.keys;
  run(sort, queue);
}

void run(const TableSumJob& given, const Queue& queue) {
  note_kernel("table_sums");
  const TableSumPlan plan = plan_table_sums(given);
  TableSumJob job = given;
  const at::Tensor staged = stage(job, queue);
  kernels::sum_table_rows(job, plan, writable(queue.workspace(plan.workspace_bytes)), queue.stream);
}

}  // namespace gpuops::gpu
