// The terms of many tables' gradients: sorted by row, summed, and then stored or applied.
//
// The tables' rows are numbered end to end, and that number is a term's key. Nothing here takes
// time or memory for a row that has no term.
#pragma once

#include "plan/reduce/segments.h"

namespace gpuops {

struct SummedTable {
  // An entry's term is the row of `terms` that its label names, counted from `first_label`.
  DenseRows terms;
  uint32_t first_label;
  uint32_t first_key, rows, width;  // the entries of a table without rows are left out
  const int64_t* ids;               // one for each of its entries, unless the job has them all
  // Contiguous. `target` gets the sums, or is the parameter that they update.
  char *target, *states[2];
  int64_t* distinct_ids;  // for compact sums, which start at run `first_run`
  uint32_t first_run;
  double rate;
};

struct TableEntries {
  const SummedTable* tables;  // on the host, in rising order of both label and key
  uint32_t table_count, count, key_count;
  // Rising. Without them, an entry's label is its own number.
  const int32_t* labels;
  // Both in sorted order, which is stable. An entry that is left out has key_count as its key.
  int32_t *keys, *order;
};

// Fills `keys` and `order`, and checks each id against its table.
struct TableSortJob : TableEntries {
  RowPicker ids;
};

enum class RowRule : uint8_t {
  kStore,           // into the row itself
  kStoreCompact,    // into one row for each run of equal keys
  kAdagrad,         // whose state is a sum of squares
  kRowwiseAdagrad,  // with one unrounded sum for each row
  kAdam,            // whose states are the two moments
};

struct RowUpdate {
  RowRule rule;
  double sign = 1, epsilon = 0, betas[2] = {};
};

// Sums each run in a fixed order.
struct TableSumJob : TableEntries {
  DType dtype;
  const char* factors;  // unrounded, one for each entry, or null
  const int32_t* runs;  // for compact sums: how many runs start at or before each sorted position
  RowUpdate update;
};

// The last table that starts at or before a label or a key. Empty ones before it start there too.
GPUOPS_HOST_DEVICE uint32_t table_of_label(const SummedTable* tables, uint32_t count,
                                           uint32_t label) {
  return last_at_most(count, label, [tables](uint32_t f) { return tables[f].first_label; });
}

GPUOPS_HOST_DEVICE uint32_t table_of_key(const SummedTable* tables, uint32_t count, uint32_t key) {
  return last_at_most(count, key, [tables](uint32_t f) { return tables[f].first_key; });
}

}  // namespace gpuops
