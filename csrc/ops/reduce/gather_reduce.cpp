// gather_reduce, which is an SpMM, and its gradients. That of x is the same reduction over the
// transposed graph (CSC), and that of the weights is an SDDMM.
#include <ATen/ops/arange.h>

#include "ops/operators.h"
#include "ops/reduce/segments.h"
#include "plan/index/sort.h"

namespace gpuops {
namespace {

struct Reduce {
  bool is_extreme, is_mean;
  float sign;
  bool ties_with_zero = false;

  static Reduce parse(const Call& call, Text name) {
    const bool is_extreme = name == "max" || name == "min";
    TORCH_CHECK(is_extreme || name == "sum" || name == "mean", call,
                "reduce must be 'sum', 'mean', 'max' or 'min', not '", name, "'");
    return {is_extreme, name == "mean", name == "min" ? -1.0f : 1.0f};
  }

  static Reduce parse_for_backward(const Call& call, Text name) {
    if (!is_scatter_extreme(name)) return parse(call, name);
    Reduce reduce = parse(call, name.substr(1));
    reduce.ties_with_zero = true;
    return reduce;
  }
};

at::Tensor reduce_rows(const Backend& backend, Input x, Input offsets, Input index, Input order,
                       Input weights, Text reduce_name, Text mode, bool padded) {
  const Call call{"gather_reduce", backend};
  check_rows(call, "x", x, x);
  const Reduce reduce = Reduce::parse(call, reduce_name);
  const Segments segments{offsets, index, order, parse_mode(call, mode), x.sym_size(0), padded};
  segments.check(call, x);
  check_weights(call, weights, x, segments.entries());
  at::Tensor result = call.result(with_rows(offsets.sym_size(0), x), x.scalar_type(), x.device());
  if (!call.has_data()) return result;

  if (row_width(x) == 0) {
    count_entries(call, segments, at::kFloat);  // for its checks
    return result;
  }
  const DenseTable table(call, segments, x);
  const at::Tensor factors = with_dense_rows(weights);
  SegmentWork(call, table.segments, x)
      .gathering(table.rows)
      .weighted(factors, reduce.sign)
      .reduce(reduce.is_extreme ? Reduction::kExtreme : Reduction::kSum, result, reduce.is_mean);
  return result;
}

// The mode that names the same rows, and leaves out the other indices.
IndexMode lenient(IndexMode mode) {
  return counts_from_end(mode) ? IndexMode::kZero : IndexMode::kPad;
}

at::Tensor pick(const Call& call, Input values, Input index, IndexMode mode) {
  return Gather::run(call, values, index, 0, 0, counts_from_end(mode) ? "zero" : "pad");
}

// An entry past the last offset gets a group that does not exist, and so stays left out.
void transpose(Segments& transposed, const Call& call, const Segments& segments, Input like,
               bool needs_order) {
  const auto list = [&](int64_t length) {
    return temporary(call, {length}, at::kInt, like.device());
  };
  const int64_t count = segments.entries().expect_int(), rows = segments.rows.expect_int();
  transposed.index = list(count);
  SegmentWork(call, {segments.offsets, {}, {}, segments.mode, count}, like)
      .compute(EntryValue::kGroup, transposed.index);
  const at::Tensor& index = segments.index;
  if (!index.defined()) return;
  const at::Tensor sorted = list(count);
  transposed.offsets = list(rows);
  SortJob sort{Indexing{index, transposed.mode, 0, 0}.indices(call, rows),
               count,
               index.stride(0) * index.element_size(),
               writable(sorted),
               writable(transposed.offsets),
               false};
  if (!needs_order) sort.labels = transposed.index.const_data_ptr<int32_t>();
  call.kernels().run(sort, like.device());
  if (needs_order) transposed.order = sorted;
  transposed.index = needs_order ? pick(call, transposed.index, sorted, transposed.mode) : sorted;
}

// For rows whose width is not 0.
class ReduceGradients {
 public:
  ReduceGradients(const Call& call, const Segments& segments, Reduce reduce, Input gradient,
                  Input x, Input weights)
      : call_(call),
        segments_(segments),
        reduce_(reduce),
        gradient_(with_dense_rows(gradient)),
        x_(x),
        table_(call, segments, x),
        weights_(with_dense_rows(weights)) {
    if (reduce.is_mean) scales_ = reciprocal_counts(call, segments, accumulator_dtype(gradient));
    if (reduce.is_extreme)
      ties_ = over_entries().owning(gradient_).share_among_ties(reduce.ties_with_zero);
  }

  at::Tensor grad_weights() const {
    const at::Tensor result =
        temporary(call_, weights_.sizes(), weights_.scalar_type(), weights_.device());
    if (reduce_.is_extreme) {
      over_entries().owning(ties_[0], ties_[1]).compute(EntryValue::kWinnersDot, result);
    } else {
      over_entries().owning(gradient_, scales_).compute(EntryValue::kDot, result);
    }
    return result;
  }

  at::Tensor grad_x(Segments transposed) const {
    if (!transposed.index.defined())
      transpose(transposed, call_, segments_, gradient_, weights_.defined());
    if (!transposed.offsets.defined()) {
      if (!weights_.defined() && !reduce_.is_extreme && !reduce_.is_mean)
        return pick(call_, gradient_, transposed.index, transposed.mode);
      transposed.offsets =
          at::arange(1, transposed.index.size(0) + 1, gradient_.options().dtype(at::kInt));
    }
    const at::Tensor weights =
        reduce_.is_mean ? weights_of_mean(transposed) : weights_for(transposed);
    const at::Tensor result = call_.result(with_rows(segments_.rows, gradient_),
                                           gradient_.scalar_type(), gradient_.device());
    SegmentWork work(call_, transposed, gradient_);
    work.weighted(weights, reduce_.sign);
    if (reduce_.is_extreme) {
      const bool is_whole = table_.segments.index.is_same(segments_.index);
      const at::Tensor own = is_whole ? table_.rows : with_dense_rows(x_);
      work.gathering(ties_[0], ties_[1]).owning(own).reduce(Reduction::kWinners, result);
    } else {
      work.gathering(gradient_).reduce(Reduction::kSum, result);
    }
    return result;
  }

 private:
  SegmentWork over_entries() const {
    return SegmentWork(call_, table_.segments, gradient_)
        .gathering(table_.rows)
        .weighted(weights_, reduce_.sign);
  }

  // A GPU reads the weights once for each slice of a wide row, and out of order that misses its
  // caches.
  at::Tensor weights_for(Segments& transposed) const {
    constexpr int64_t kSlicedRowBytes = 512, kCachedBytes = 16 << 20;
    if (!transposed.order.defined() || weights_.is_cpu() ||
        weights_.numel() * weights_.element_size() < kCachedBytes ||
        row_width(gradient_) * gradient_.element_size() < kSlicedRowBytes) {
      return weights_;
    }
    return pick(call_, weights_, std::exchange(transposed.order, {}), transposed.mode);
  }

  // Dividing the gradient instead would take a pass over it, and round a half type twice.
  at::Tensor weights_of_mean(Segments& transposed) const {
    const at::Tensor order = std::exchange(transposed.order, {});
    if (!weights_.defined()) {
      transposed.order = transposed.index;
      return scales_;
    }
    std::vector<int64_t> column(weights_.dim(), 1);
    column[0] = transposed.index.size(0);
    const at::Tensor sorted =
        order.defined() ? pick(call_, weights_, order, transposed.mode) : weights_;
    const at::Tensor scales = pick(call_, scales_, transposed.index, transposed.mode).view(column);
    return sorted.to(scales.scalar_type()).mul(scales).contiguous();
  }

  const Call& call_;
  const Segments& segments_;
  const Reduce reduce_;
  const at::Tensor gradient_, x_;
  const DenseTable table_;
  const at::Tensor weights_;
  at::Tensor scales_;  // of a mean's groups
  Tensors ties_;       // of an extreme
};

void check_transposed(const Call& call, const Segments& transposed, const Segments& segments,
                      Input gradient) {
  if (!transposed.index.defined()) {
    TORCH_CHECK(
        !segments.order.defined() && !transposed.order.defined() && !transposed.offsets.defined(),
        call, "an order and inverse offsets need the inverse index");
    return;
  }
  Segments whole = transposed;
  if (!whole.offsets.defined()) whole.offsets = transposed.index;  // which must be as long
  whole.check(call, gradient);
  check_shape(call, "inverse_offsets", whole.offsets, {segments.rows});
  check_shape(call, "inverse_index", transposed.index, {segments.entries()});
}

}  // namespace

at::Tensor GatherReduce::run(const Call& call, Input x, Input offsets, OptionalInput index,
                             OptionalInput weights, Text reduce, Text mode, bool padded) {
  return reduce_rows(call.backend, x, offsets, or_absent(index), {}, or_absent(weights), reduce,
                     mode, padded);
}

at::Tensor GraphReduce::run(const Call& call, Input x, Input offsets, Input index,
                            OptionalInput weights, Text reduce, Text mode, OptionalInput order,
                            OptionalInput, Input, OptionalInput) {
  // Only the weights follow the order.
  return reduce_rows(call.backend, x, offsets, index, weights ? or_absent(order) : at::Tensor(),
                     or_absent(weights), reduce, mode, true);
}

at::Tensor GraphGather::run(const Call& call, Input x, Input index, Input, Input) {
  return Gather::run({"gather", call.backend}, x, index, 0, 0, "strict");
}

TensorPair GatherReduceBackward::run(const Call& own, Input gradient, OptionalInput x,
                                     Input offsets, OptionalInput index, OptionalInput weights,
                                     Text reduce_name, Text mode, OptionalInput order,
                                     OptionalInput inverse_offsets, OptionalInput inverse_index,
                                     OptionalInput inverse_order, c10::SymInt rows,
                                     int64_t wanted) {
  const Call call{"gather_reduce", own.backend};
  check_rows(call, "gradient", gradient, gradient);
  const Reduce reduce = Reduce::parse_for_backward(call, reduce_name);
  const auto if_weighted = [&](OptionalInput t) { return weights ? or_absent(t) : at::Tensor(); };
  const Segments segments{offsets, or_absent(index), if_weighted(order), parse_mode(call, mode),
                          rows};
  const Segments transposed{or_absent(inverse_offsets), or_absent(inverse_index),
                            if_weighted(inverse_order), lenient(segments.mode),
                            gradient.sym_size(0)};
  segments.check(call, gradient);
  if (wanted & 1) check_transposed(call, transposed, segments, gradient);
  check_shape(call, "offsets", offsets, {gradient.sym_size(0)});
  check_weights(call, or_absent(weights), gradient, segments.entries());
  const bool wants_x = wanted & 1, wants_weights = weights && wanted & 2;
  if (reduce.is_extreme || wants_weights || x) {
    check_rows(call, "x", or_absent(x), gradient);
    check_shape(call, "x", *x, with_rows(rows, gradient));
  }

  at::Tensor grad_x, grad_weights;
  if (call.has_data() && row_width(gradient) > 0) {
    const ReduceGradients gradients(call, segments, reduce, gradient, or_absent(x),
                                    or_absent(weights));
    if (wants_x) grad_x = gradients.grad_x(transposed);
    if (wants_weights) grad_weights = gradients.grad_weights();
  }
  const auto result = [&](c10::SymIntArrayRef shape, Input like) {
    const at::Tensor empty = call.result(shape, like.scalar_type(), like.device());
    return call.has_data() && empty.numel() > 0 ? empty.zero_() : empty;
  };
  const Shape unwanted{c10::SymInt(0)};
  if (!grad_x.defined()) grad_x = result(wants_x ? with_rows(rows, gradient) : unwanted, gradient);
  if (!grad_weights.defined())
    grad_weights =
        wants_weights ? result(weights->sym_sizes(), *weights) : result(unwanted, gradient);
  return {std::move(grad_x), std::move(grad_weights)};
}

}  // namespace gpuops
