// What the operators that take an index share.
#pragma once

#include "ops/call.h"
#include "plan/index/indices.h"

namespace gpuops {

// An index tensor and the dimension that it picks along, checked.
struct Indexing {
  const at::Tensor& index;
  IndexMode mode;
  int64_t batch_dims;
  int64_t dim;

  // The dimensions of `index` that replace `dim`.
  int64_t picking_dims() const { return index.dim() - batch_dims; }

  Indices indices(const Call& call, int64_t bound) const {
    return {readable(index), bound, index.scalar_type() == at::kLong, mode, OpName::of(call.op)};
  }
};

IndexMode parse_mode(const Call& call, std::string_view mode);

void check_index_dtype(const Call& call, const char* name, const at::Tensor& index);

// Checks `index`, and returns `batch_dims` counted from the front.
int64_t check_index(const Call& call, const at::Tensor& index, const at::Tensor& values,
                    int64_t batch_dims);

// Checks that the batch dimensions come before `dim`, and are those of `values`.
void check_batches(const Call& call, const Indexing& indexing, const char* name,
                   const at::Tensor& values);

// Under "raise" and "strict", no index fits a dimension of length 0, and shapes alone prove it.
void check_bound_not_zero(const Call& call, const Indexing& indexing, const c10::SymInt& bound);

// Under "raise" and "strict", checks every index. For results so empty that no kernel reads them.
void check_unread_indices(const Call& call, const Indexing& indexing, int64_t bound);

}  // namespace gpuops
