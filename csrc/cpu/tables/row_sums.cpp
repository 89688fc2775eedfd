// Sorts each table's entries by a radix sort, and shares out their runs.
#include "plan/tables/row_sums.h"

#include <memory>
#include <numeric>
#include <utility>

#include "cpu/simd/table.h"
#include "cpu/tables/tasks.h"
#include "ops/diagnostics.h"

namespace gpuops::cpu {
namespace {

// So many counters stay in L1.
constexpr int kMaxDigitBits = 11;
constexpr int64_t kEntriesPerThread = 8 << 10, kPositionsPerTask = 512;

struct Span {
  int64_t first, count, place;  // where a table's entries lie, and where they go
};

void sort_table(const TableSortJob& job, uint32_t f, Span span) {
  const SummedTable& table = job.tables[f];
  int32_t *const keys = job.keys + span.place, *const order = job.order + span.place;
  if (table.rows == 0) {
    std::fill_n(keys, span.count, job.key_count);
    return std::iota(order, order + span.count, span.first);
  }
  // An id lies above its entry's number.
  const std::unique_ptr<uint64_t[]> pairs(new uint64_t[2 * span.count]);
  uint64_t *from = pairs.get(), *to = from + span.count;
  bool is_sorted = true;
  for (int64_t i = 0, last = 0, id; i < span.count; ++i, last = id) {
    id = table.ids ? table.ids[i] : job.ids.index_at(span.first + i);
    check_id(job.ids.indices.op, f, id, table.rows);
    from[i] = uint64_t(id) << 32 | (span.first + i), is_sorted &= last <= id;
  }

  // A few entries do not repay many counters.
  const int bits = is_sorted ? 0 : ceil_log2(table.rows);
  const int passes = ceil_div(bits, std::clamp(ceil_log2(span.count), 4, kMaxDigitBits));
  for (int pass = 0; pass < passes; ++pass, std::swap(from, to)) {
    const int digit_bits = ceil_div(bits, passes), shift = 32 + pass * digit_bits;
    const uint32_t digits = 1u << digit_bits;
    uint32_t next[1 << kMaxDigitBits];
    std::fill_n(next, digits, 0);
    for (int64_t i = 0; i < span.count; ++i) ++next[from[i] >> shift & (digits - 1)];
    std::exclusive_scan(next, next + digits, next, 0u);
    for (int64_t i = 0; i < span.count; ++i) to[next[from[i] >> shift & (digits - 1)]++] = from[i];
  }
  for (int64_t i = 0; i < span.count; ++i)
    keys[i] = table.first_key + (from[i] >> 32), order[i] = static_cast<int32_t>(from[i]);
}

}  // namespace

void run(const TableSortJob& job) {
  const auto first_entry = [&](uint32_t f) -> int64_t {
    if (f == job.table_count) return job.count;
    const int32_t label = job.tables[f].first_label;
    return job.labels ? std::lower_bound(job.labels, job.labels + job.count, label) - job.labels
                      : label;
  };
  // Entries that are left out go to the end.
  std::vector<Span> spans(job.table_count);
  for (int64_t f = 0, front = 0, back = job.count; f < job.table_count; ++f) {
    const int64_t first = first_entry(f), count = first_entry(f + 1) - first;
    spans[f] = {first, count,
                job.tables[f].rows ? std::exchange(front, front + count) : back -= count};
  }
  for_each_task(job.table_count, job.count >= 2 * kEntriesPerThread,
                [&](int64_t f) { sort_table(job, f, spans[f]); });
}

void run(const TableSumJob& job) {
  note_kernel("table_sums");
  for_each_task(ceil_div(job.count, kPositionsPerTask), true, [&](int64_t task) {
    simd().sum_runs(job, task * kPositionsPerTask,
                    smaller((task + 1) * kPositionsPerTask, job.count));
  });
}

}  // namespace gpuops::cpu
