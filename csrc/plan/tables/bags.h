// Bags from many embedding tables at once.
#pragma once

#include "plan/reduce/segments.h"

namespace gpuops {

struct Table {
  DenseRows rows;
  uint32_t count, width;
  uint32_t column;            // where its bags lie in a row of the result
  uint32_t empty_before = 0;  // for a GPU: the tables of width 0 that come earlier in its launch
};

// Group f * batch + b is sample b's bag in table f. The ids' own bound is not used: each is checked
// against its table, and the offsets are checked too.
struct Bags {
  DType dtype;
  Groups groups;
  RowPicker ids;
  uint32_t batch;
};

// The result is contiguous, [batch, width].
struct BagsJob : Bags {
  const Table* tables;  // on the host
  int64_t table_count, width;
  EntryWeights weights;
  bool divides;
  char* result;
};

// For each entry, its row times its bag's gradient, unrounded.
struct BagDotsJob : Bags {
  const Table* tables;
  int64_t table_count;
  const int32_t* entry_groups;
  DenseRows gradient;
  char* result;
};

}  // namespace gpuops
