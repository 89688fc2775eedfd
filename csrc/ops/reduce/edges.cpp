// The operators on edges that come in any order: SpMM and SDDMM, on gather_reduce's kernels.
#include "ops/operators.h"
#include "ops/reduce/segments.h"
#include "plan/index/sort.h"

namespace gpuops {
namespace {

void check_edges(const Call& call, Input x, OptionalInput source, Input target,
                 const c10::SymInt& size, OptionalInput offsets, OptionalInput order) {
  if (source) check_list(call, "source", *source, x);
  check_list(call, "target", target, x);
  check_shape(call, "target", target, {source ? source->sym_size(0) : x.sym_size(0)});
  check_counts(call, x.sym_size(0), size, target.sym_size(0));
  TORCH_SYM_CHECK(size.sym_ge(0), call, "size must be 0 or more, not ", size);
  check_bound_not_zero(call, {target, IndexMode::kStrict, 0, 0}, size);
  TORCH_CHECK(offsets || !order, call, "an order needs its offsets");
  if (offsets) check_shape(call, "offsets", *offsets, {size});
  if (order) check_shape(call, "order", *order, target.sym_sizes());
}

// The row of x for each edge, target by target.
std::optional<at::Tensor> sorted_rows(const Call& call, OptionalInput source, OptionalInput order) {
  if (!source || !order) return source ? source : order;
  return Gather::run(call, *source, *order, 0, 0, "strict");
}

}  // namespace

std::tuple<at::Tensor, at::Tensor, at::Tensor> EdgeReduce::run(
    const Call& own, Input x, OptionalInput source, Input target, OptionalInput weights,
    c10::SymInt size, Text reduce, OptionalInput known_offsets, OptionalInput known_order,
    OptionalInput, OptionalInput) {
  const Call call{"gather_reduce", own.backend};
  check_rows(call, "x", x, x);
  TORCH_CHECK(reduce == "sum" || reduce == "mean" || is_scatter_extreme(reduce), own,
              "reduce must be 'sum', 'mean', 'amax' or 'amin', not '", reduce, "'");
  TORCH_CHECK(source || !weights, own, "weights need sources");
  check_edges(call, x, source, target, size, known_offsets, known_order);
  check_weights(call, or_absent(weights), x, target.sym_size(0));

  const bool sorts = !known_offsets;
  const at::Tensor new_offsets = call.result({sorts ? size : 0}, at::kInt, x.device());
  const at::Tensor new_order = call.result({sorts ? target.sym_size(0) : 0}, at::kInt, x.device());
  if (sorts && call.has_data()) {
    const Indexing by_target{target, IndexMode::kStrict, 0, 0};
    call.kernels().run(SortJob{by_target.indices(call, new_offsets.size(0)), target.size(0),
                               target.stride(0) * target.element_size(), writable(new_order),
                               writable(new_offsets), false},
                       x.device());
  }
  const at::Tensor& offsets = sorts ? new_offsets : *known_offsets;
  const std::optional<at::Tensor> order = sorts ? new_order : known_order;
  const std::optional<at::Tensor> rows = sorted_rows(call, source, order);
  const Text name = reduce.substr(is_scatter_extreme(reduce));
  return {
      rows ? GraphReduce::run(call, x, offsets, *rows, weights, name, "strict", order, {}, {}, {})
           : GatherReduce::run(call, x, offsets, {}, {}, name, "strict", true),
      new_offsets, new_order};
}

at::Tensor EdgeDot::run(const Call& own, Input at_sources, Input at_targets, Input source,
                        Input target, int64_t rank, bool in_float32, Input offsets,
                        OptionalInput order, OptionalInput, OptionalInput) {
  const Call call{"Graph.dot", own.backend};
  check_rows(call, "at_sources", at_sources, at_sources);
  check_rows(call, "at_targets", at_targets, at_sources);
  check_shape(call, "at_targets", at_targets, with_rows(at_targets.sym_size(0), at_sources));
  check_edges(call, at_sources, source, target, at_targets.sym_size(0), offsets, order);
  TORCH_CHECK(rank >= 1 && rank <= at_sources.dim(), own, "rank must be from 1 to ",
              at_sources.dim(), ", not ", rank);
  Shape shape = with_rows(source.sym_size(0), at_sources);
  shape.resize(rank);
  const at::ScalarType dtype = in_float32 ? at::kFloat : at_sources.scalar_type();
  if (!call.has_data()) return call.result(shape, dtype, at_sources.device());

  // It is the gradient of a sum's weights, whose own values are not read.
  Shape one_row = shape;
  one_row[0] = 1;
  const at::Tensor weights = call.result(one_row, dtype, at_sources.device()).expand_symint(shape);
  constexpr int64_t kOnlyWeights = 2;
  return std::get<1>(GatherReduceBackward::run(
      call, at_targets, at_sources, offsets, sorted_rows(call, source, order), weights, "sum",
      "strict", order, {}, {}, {}, at_sources.sym_size(0), kOnlyWeights));
}

}  // namespace gpuops
