// segment_softmax and its gradient.
#include "ops/operators.h"
#include "ops/reduce/segments.h"

namespace gpuops {
namespace {

// The gradient, if there is one, is that of the result `x`.
at::Tensor softmax_or_gradient(const Backend& backend, Input x, Input gradient, Input offsets,
                               Input order, bool padded = true) {
  const Call call{"segment_softmax", backend};
  check_rows(call, "x", x, x);
  const Segments segments{offsets, order, order, IndexMode::kStrict, x.sym_size(0), padded};
  segments.check(call, x);
  if (order.defined()) check_shape(call, "order", order, {x.sym_size(0)});
  if (gradient.defined()) {
    check_rows(call, "gradient", gradient, x);
    check_shape(call, "gradient", gradient, x.sym_sizes());
  }
  at::Tensor result = call.result(x.sym_sizes(), x.scalar_type(), x.device());
  if (!call.has_data()) return result;

  if (row_width(x) == 0) {
    count_entries(call, segments, at::kFloat);  // for its checks
    return result;
  }
  const at::Tensor first = with_dense_rows(x), second = with_dense_rows(gradient);
  SegmentWork(call, segments, x).gathering(first, second).normalise(result);
  return result;
}

}  // namespace

at::Tensor SegmentSoftmax::run(const Call& call, Input x, Input offsets, bool padded) {
  return softmax_or_gradient(call.backend, x, {}, offsets, {}, padded);
}

at::Tensor GraphSoftmax::run(const Call& call, Input x, Input offsets, Input order) {
  return softmax_or_gradient(call.backend, x, {}, offsets, order);
}

at::Tensor SegmentSoftmaxBackward::run(const Call& call, Input gradient, Input result,
                                       Input offsets, OptionalInput order) {
  call.check_operand("gradient", gradient, result);
  return softmax_or_gradient(call.backend, result, gradient, offsets, or_absent(order));
}

}  // namespace gpuops
