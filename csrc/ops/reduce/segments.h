// What gather_reduce, segment_softmax and their gradients share.
#pragma once

#include "ops/index/indexing.h"
#include "ops/operator.h"
#include "plan/reduce/segments.h"

namespace gpuops {

// The tensors that say which entries there are. Without an index, entry j is row j.
struct Segments {
  at::Tensor offsets, index, order;
  IndexMode mode;
  c10::SymInt rows;  // that there are to gather from
  bool is_padded = true;

  c10::SymInt entries() const { return index.defined() ? index.sym_size(0) : rows; }
  void check(const Call& call, Input values) const;
};

// For sizes that may be symbolic. The kernels count in 32 bits.
void check_counts(const Call& call, const c10::SymInt& rows, const c10::SymInt& groups,
                  const c10::SymInt& entries);
// A 1-D index.
void check_list(const Call& call, const char* name, Input list, Input values);
// A floating tensor with a dimension of rows.
void check_rows(const Call& call, const char* name, Input values, Input first);
// `weights` may be absent. `values` has the rows' shape and dtype.
void check_weights(const Call& call, Input weights, Input values, const c10::SymInt& entries);

inline bool is_scatter_extreme(Text reduce) { return reduce == "amax" || reduce == "amin"; }

Shape with_rows(const c10::SymInt& rows, Input like);
int64_t row_width(Input rows);
inline at::ScalarType accumulator_dtype(Input x) {
  return x.dtype() == at::kDouble ? at::kDouble : at::kFloat;
}

// The same values, with each row contiguous.
at::Tensor with_dense_rows(Input rows);
DenseRows dense_rows(Input rows);

// A table with dense rows, and the entries that gather from it. Of a strided table that is longer
// than the index, only the rows that are gathered are copied.
struct DenseTable {
  Segments segments;
  at::Tensor rows;

  DenseTable(const Call& call, const Segments& segments, Input table);
};

// Sets up a job's operands, and runs it. Tensors that are given to it must have dense rows.
class SegmentWork {
 public:
  // `like` gives the rows' dtype and width, which is not 0.
  SegmentWork(const Call& call, const Segments& segments, Input like);

  SegmentWork& gathering(Input first, Input second = {});
  SegmentWork& owning(Input first, Input second = {});
  SegmentWork& weighted(Input weights, float sign = 1);

  void reduce(Reduction reduction, Input result, bool divides = false) const;
  // The two rows of Reduction::kTies.
  Tensors share_among_ties(bool ties_with_zero) const;
  void compute(EntryValue value, Input result) const;
  // The softmax of what is gathered, or with two operands its gradient.
  void normalise(Input result) const;

 private:
  at::Tensor accumulator_result(int64_t planes) const;

  const Call& call_;
  const at::Device device_;
  const at::ScalarType accumulator_dtype_;
  SegmentOperands operands_{};
};

// How many entries of each group are not left out, in `dtype`. It checks offsets and indices.
at::Tensor count_entries(const Call& call, const Segments& segments, at::ScalarType dtype);
// What a mean multiplies each group by.
at::Tensor reciprocal_counts(const Call& call, const Segments& segments, at::ScalarType dtype);

}  // namespace gpuops
