// Sets up the sort and the sums of many tables' terms, for a gradient or for an optimizer.
#pragma once

#include "ops/reduce/segments.h"
#include "plan/tables/row_sums.h"

namespace gpuops {

inline void check_table_count(const Call& call, size_t count) {
  TORCH_CHECK(count >= 1 && count <= kMaxTensors, call, "there must be from 1 to 2^20 tables, not ",
              count);
}

inline void check_row_count(const Call& call, const c10::SymInt& rows) {
  TORCH_CHECK(rows.maybe_as_int().value_or(0) < kInt32Bound, call,
              "the tables must have under 2^31 rows together, but have ", rows);
}

class SummedTables {
 public:
  // `like` has the tables' dtype and device.
  SummedTables(const Call& call, Input like) : call_(call), like_(like) {}

  // `labels` is how many rows `terms` has. The result is valid until the next is added.
  SummedTable& add(DenseRows terms, int64_t labels, int64_t rows, int64_t width) {
    tables.push_back({terms, label_count_, entries_.key_count, uint32_t(rows), uint32_t(width)});
    label_count_ += labels, entries_.key_count += rows;
    return tables.back();
  }

  uint32_t key_count() const { return entries_.key_count; }

  // `count` is not 0. `labels` may be absent, and must otherwise outlive the sums.
  void sort(int64_t count, Input labels, const RowPicker& ids) {
    keys = temporary(call_, {count}, at::kInt, like_.device());
    order_ = temporary(call_, {count}, at::kInt, like_.device());
    entries_.tables = tables.data(), entries_.table_count = tables.size(), entries_.count = count;
    entries_.labels = labels.defined() ? labels.const_data_ptr<int32_t>() : nullptr;
    entries_.keys = keys.mutable_data_ptr<int32_t>(),
    entries_.order = order_.mutable_data_ptr<int32_t>();
    call_.kernels().run(TableSortJob{entries_, ids}, like_.device());
  }

  void sum(const RowUpdate& update, Input factors = {}, const int32_t* runs = nullptr) const {
    call_.kernels().run(TableSumJob{entries_, *dtype_of(like_.scalar_type()),
                                    factors.defined() ? readable(factors) : nullptr, runs, update},
                        like_.device());
  }

  std::vector<SummedTable> tables;
  at::Tensor keys;

 private:
  const Call& call_;
  const at::Tensor& like_;
  TableEntries entries_{};
  uint32_t label_count_ = 0;
  at::Tensor order_;
};

}  // namespace gpuops
