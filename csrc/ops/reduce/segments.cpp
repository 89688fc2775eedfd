#include "ops/reduce/segments.h"

#include <ATen/ops/arange.h>

#include "ops/index/operators.h"

namespace gpuops {
namespace {

RowPicker picker_of(const Call& call, Input index, IndexMode mode, int64_t bound) {
  if (!index.defined() || index.numel() == 0) return {};
  return {Indexing{index, mode, 0, 0}.indices(call, bound), index.stride(0) * index.element_size()};
}

int64_t if_known(const c10::SymInt& size) { return size.maybe_as_int().value_or(0); }

bool has_dense_rows(Input rows) {
  if (!rows.defined() || rows.numel() == 0) return true;
  if (rows.size(0) > 1 && rows.stride(0) * rows.element_size() > UINT32_MAX) return false;
  for (int64_t d = rows.dim() - 1, dense = 1; d > 0; dense *= rows.size(d--)) {
    if (rows.size(d) != 1 && rows.stride(d) != dense) return false;
  }
  return true;
}

}  // namespace

void check_list(const Call& call, const char* name, Input list, Input values) {
  call.check_operand(name, list, values);
  check_index_dtype(call, name, list);
  TORCH_CHECK(list.dim() == 1, call, name, " must have one dimension, but has shape ",
              list.sym_sizes());
}

void check_counts(const Call& call, const c10::SymInt& rows, const c10::SymInt& groups,
                  const c10::SymInt& entries) {
  TORCH_CHECK(std::max({if_known(rows), if_known(groups), if_known(entries)}) < kInt32Bound, call,
              "rows, groups and entries must each be under 2^31, but this call has ", rows, ", ",
              groups, " and ", entries);
}

void Segments::check(const Call& call, Input values) const {
  check_list(call, "offsets", offsets, values);
  if (index.defined()) {
    check_list(call, "index", index, values);
    check_bound_not_zero(call, {index, mode, 0, 0}, rows);
  }
  if (order.defined()) {
    check_list(call, "order", order, values);
    check_shape(call, "order", order, {entries()});
  }
  check_counts(call, rows, offsets.sym_size(0), entries());
  const bool lacks_groups = !is_padded && TORCH_GUARD_OR_FALSE(offsets.sym_size(0).sym_eq(0)) &&
                            TORCH_GUARD_OR_FALSE(entries().sym_gt(0));
  TORCH_CHECK_INDEX(!lacks_groups, call, "the last offset must be ", entries(),
                    ", the number of entries, but there is none. " GPUOPS_OFFSETS_ARE_ENDS);
}

void check_rows(const Call& call, const char* name, Input values, Input first) {
  call.check_operand(name, values, first);
  const at::ScalarType dtype = values.scalar_type();
  TORCH_CHECK(c10::isFloatingType(dtype) && dtype_of(dtype), call, name,
              " must be float16, bfloat16, float32 or float64, not ", name_of(dtype));
  TORCH_CHECK(dtype == first.scalar_type(), call, name, " must be ", name_of(first.scalar_type()),
              ", not ", name_of(dtype));
  TORCH_CHECK(values.dim() > 0, call, name, " must have a dimension of rows, but has shape []");
  int64_t width = 1;
  for (const c10::SymInt& size : values.sym_sizes().slice(1))
    width = smaller(width * smaller(if_known(size), kRowWidthBound), kRowWidthBound);
  TORCH_CHECK(width < kRowWidthBound, call, "a row must have under 2^28 values, but ", name,
              " has shape ", values.sym_sizes());
}

void check_weights(const Call& call, Input weights, Input values, const c10::SymInt& entries) {
  if (!weights.defined()) return;
  call.check_operand("weights", weights, values);
  TORCH_CHECK(weights.dtype() == values.dtype() || weights.dtype() == at::kFloat, call,
              "weights must be float32 or have the dtype of x, ", name_of(values.scalar_type()),
              ", but are ", name_of(weights.scalar_type()));
  Shape shape = with_rows(entries, values);
  shape.resize(std::clamp<int64_t>(weights.dim(), 1, values.dim()));
  check_shape(call, "weights", weights, shape, "[entries, leading dimensions of a row]");
}

Shape with_rows(const c10::SymInt& rows, Input like) {
  Shape shape(like.sym_sizes().begin(), like.sym_sizes().end());
  shape[0] = rows;
  return shape;
}

int64_t row_width(Input rows) { return c10::multiply_integers(rows.sizes().slice(1)); }

at::Tensor with_dense_rows(Input rows) {
  if (has_dense_rows(rows)) return rows;
  return rows.stride(0) ? rows.contiguous() : rows[0].contiguous().expand(rows.sizes());
}

DenseTable::DenseTable(const Call& call, const Segments& given, Input table) : segments(given) {
  const at::Tensor& index = given.index;
  if (has_dense_rows(table) || !index.defined() || index.size(0) >= table.size(0) ||
      table.stride(0) == 0) {
    rows = with_dense_rows(table);
    return;
  }
  // Entry j now gathers row j. An index that names no row stays, to fail or be left out as before.
  const int64_t length = table.size(0);
  const bool wraps = counts_from_end(given.mode);
  const at::Tensor names_row = index.ge(wraps ? -length : 0).logical_and_(index.lt(length));
  segments.index = at::arange(index.size(0), index.options()).where(names_row, index);
  rows = Gather::run(call, table, index, 0, 0, wraps ? "zero" : "pad");
}

DenseRows dense_rows(Input rows) {
  if (!rows.defined()) return {};
  return {readable(rows),
          static_cast<uint32_t>(rows.size(0) > 1 ? rows.stride(0) * rows.element_size() : 0)};
}

SegmentWork::SegmentWork(const Call& call, const Segments& segments, Input like)
    : call_(call), device_(like.device()), accumulator_dtype_(accumulator_dtype(like)) {
  const auto& [offsets, index, order, mode, rows, is_padded] = segments;
  const int64_t count = segments.entries().expect_int();
  operands_.dtype = *dtype_of(like.scalar_type());
  operands_.entries = {{Indexing{offsets, IndexMode::kRaise, 0, 0}.indices(call, count),
                        offsets.stride(0) * offsets.element_size(), offsets.size(0), is_padded},
                       picker_of(call, index, mode, rows.expect_int()),
                       picker_of(call, order, mode, count)};
  operands_.width = operands_.weights.head_width = row_width(like);
  operands_.sign = 1;
}

SegmentWork& SegmentWork::gathering(Input first, Input second) {
  operands_.gathered[0] = dense_rows(first), operands_.gathered[1] = dense_rows(second);
  return *this;
}

SegmentWork& SegmentWork::owning(Input first, Input second) {
  operands_.own[0] = dense_rows(first), operands_.own[1] = dense_rows(second);
  return *this;
}

SegmentWork& SegmentWork::weighted(Input weights, float sign) {
  operands_.sign = sign;
  if (!weights.defined()) return *this;
  operands_.weights = {dense_rows(weights), weights.dtype() == at::kFloat,
                       operands_.width / row_width(weights)};
  operands_.entries.weight_rows.indices.bound = weights.size(0);
  return *this;
}

void SegmentWork::reduce(Reduction reduction, Input result, bool divides) const {
  SegmentJob job{operands_, reduction, divides};
  job.result = writable(result);
  if (job.entries.groups.count > 0) call_.kernels().run(job, device_);
}

at::Tensor SegmentWork::accumulator_result(int64_t planes) const {
  return temporary(call_, {operands_.entries.groups.count, planes, operands_.width},
                   accumulator_dtype_, device_);
}

Tensors SegmentWork::share_among_ties(bool ties_with_zero) const {
  const at::Tensor result = accumulator_result(2);
  SegmentJob job{operands_, Reduction::kTies, false, ties_with_zero};
  job.result = writable(result);
  if (job.entries.groups.count > 0) call_.kernels().run(job, device_);
  return result.unbind(1);
}

void SegmentWork::compute(EntryValue value, Input result) const {
  EntryJob job{operands_, value};
  job.result = writable(result);
  if (job.entries.count() > 0) call_.kernels().run(job, device_);
}

void SegmentWork::normalise(Input result) const {
  const bool is_gradient = operands_.gathered[1].data;
  SoftmaxJob job{{operands_, is_gradient ? Reduction::kProducts : Reduction::kSoftmax, false},
                 {operands_, is_gradient ? EntryValue::kSoftmaxGradient : EntryValue::kSoftmax}};
  const int64_t groups = operands_.entries.groups.count, planes = is_gradient ? 1 : 2;
  const at::Tensor summary = accumulator_result(planes);
  job.summary.result = writable(summary), job.shares.result = writable(result);
  const auto plane_bytes = static_cast<uint32_t>(operands_.width * summary.element_size());
  for (uint32_t plane = 0; plane < planes; ++plane)
    job.shares.own[plane] = {job.summary.result + plane * plane_bytes,
                             uint32_t(planes * plane_bytes)};
  if (groups + operands_.entries.count() > 0) call_.kernels().run(job, device_);
}

at::Tensor count_entries(const Call& call, const Segments& segments, at::ScalarType dtype) {
  const at::Device device = segments.offsets.device();
  const at::Tensor ones = temporary(call, {1}, dtype, device).fill_(1);
  const at::Tensor counts = temporary(call, segments.offsets.sizes(), dtype, device);
  SegmentWork(call, segments, ones).gathering(ones).reduce(Reduction::kSum, counts);
  return counts;
}

at::Tensor reciprocal_counts(const Call& call, const Segments& segments, at::ScalarType dtype) {
  if (segments.index.defined() && !fails_outside(segments.mode))
    return count_entries(call, segments, dtype).clamp_min_(1).reciprocal_();
  const at::Tensor counts = segments.offsets.clone(at::MemoryFormat::Contiguous);
  counts.slice(0, 1).sub_(segments.offsets.slice(0, 0, -1));
  return counts.to(dtype).clamp_min_(1).reciprocal_();
}

}  // namespace gpuops
