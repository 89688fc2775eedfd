// What becomes of a finished accumulator: the bias is added, the activation applied, and it is
// rounded once. Every kernel that stores a product gets its values from here. cpu/gemm/epilogue.h
// is the CPU's twin.
#pragma once

#include "base/word.h"
#include "kernels/common/math.cuh"
#include "kernels/common/streaming.cuh"
#include "plan/gemm/activation.h"
#include "plan/gemm/activation_math.h"
#include "plan/gemm/gemm.h"

namespace gpuops::kernels {

// One thread's results, which round as a store asks for them. Until activate(), they are the
// pre-activation.
template <class Acc>
class Results {
 public:
  GPUOPS_DEVICE explicit Results(Acc* values) : values_(values) {}

  template <class Out>
  GPUOPS_DEVICE Out at(int i) const {
    return narrow<Out>(values_[i]);
  }

  // Results i and i + 1 in a half type, with the first in the low bits.
  template <class Out>
  GPUOPS_DEVICE uint32_t pair(int i) const {
    return narrow_pair<Out>(values_[i], values_[i + 1]);
  }

  // Stores result i in a c whose operands are of type T.
  template <class T>
  GPUOPS_DEVICE void store(int i, const Matrix& c, bool holds_accumulators, int64_t row,
                           int64_t column) const {
    if (holds_accumulators) {
      *c.at<Acc>(row, column) = at<Acc>(i);
    } else {
      *c.at<T>(row, column) = at<T>(i);
    }
  }

  template <class Out, int Count>
  GPUOPS_DEVICE Pack<Out, Count> pack() const {
    if constexpr (sizeof(Out) == 2 && Count % 2 == 0) {
      Pack<uint32_t, Count / 2> pairs;
#pragma unroll
      for (int i = 0; i < Count; i += 2) pairs.at[i / 2] = pair<Out>(i);
      return bit_cast<Pack<Out, Count>>(pairs);
    } else {
      Pack<Out, Count> values;
#pragma unroll
      for (int i = 0; i < Count; ++i) values.at[i] = at<Out>(i);
      return values;
    }
  }

  // On the first Count results. `values` holds their partners in the row's second half, if gated.
  template <int Count>
  GPUOPS_DEVICE void activate(Activation activation, Results values) const {
    Acc* const own = values_;
    with_function(activation.function, [own](auto tag) {
#pragma unroll
      for (int i = 0; i < Count; ++i)
        own[i] = activated<decltype(tag)::kFunction, DeviceMath<Acc>>(own[i]);
    });
    if (!activation.is_gated) return;
#pragma unroll
    for (int i = 0; i < Count; ++i) own[i] *= values.values_[i];
  }

 private:
  Acc* values_;
};

// Works in place, on Count accumulators. If there is a bias, asks for bias_at(i) in rising order.
template <int Count, class Acc, class BiasAt>
GPUOPS_DEVICE Results<Acc> apply_epilogue(Acc* acc, bool has_bias, BiasAt bias_at) {
  if (has_bias) {
#pragma unroll
    for (int i = 0; i < Count; ++i) acc[i] += widen(bias_at(i));
  }
  return Results<Acc>(acc);
}

template <class Acc, int Count, class BiasAt>
GPUOPS_DEVICE Results<Acc> apply_epilogue(Acc (&acc)[Count], bool has_bias, BiasAt bias_at) {
  return apply_epilogue<Count>(+acc, has_bias, bias_at);
}

// The epilogue of backward, for Count neighbouring columns of one row. Loading is a step of its
// own, so a thread can have several in flight.
template <class T, int Count>
class GradientEpilogue {
  using Acc = AccOf<T>;
  using Values = Pack<T, Count>;

 public:
  GPUOPS_DEVICE void load(const ActivationGradient& tensors, Activation activation, int64_t width,
                          int64_t row, int64_t column) {
    const T* first = reinterpret_cast<const T*>(tensors.preactivation) +
                     row * width * activation.halves() + column;
    gates_ = load_once<Values>(first);
    if (activation.is_gated) values_ = load_once<Values>(first + width);
  }

  static GPUOPS_DEVICE Acc scale_of(const ActivationGradient& tensors, int64_t row) {
    return tensors.row_scales ? reinterpret_cast<const Acc*>(tensors.row_scales)[row] : 1;
  }

  // Writes all but the dot product, and returns these columns' part of that.
  template <ActivationFunction F>
  GPUOPS_DEVICE Acc finish(FunctionTag<F>, const Acc (&gradient)[Count], Acc scale,
                           const ActivationGradient& tensors, Activation activation, int64_t width,
                           int64_t row, int64_t column) const {
    const Values gates = bit_cast<Values>(gates_), values = bit_cast<Values>(values_);
    Acc result[Count], grad_gates[Count], grad_values[Count], dot = 0;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const auto found =
          derivatives<F, DeviceMath<Acc>>(gradient[i] * scale, widen(gates.at[i]),
                                          activation.is_gated ? widen(values.at[i]) : Acc{1});
      dot += gradient[i] * found.result;
      result[i] = found.result * scale, grad_gates[i] = found.grad_gate,
      grad_values[i] = found.grad_value;
    }
    const auto store = [](char* tensor, int64_t at, Acc* values) {
      store_once(reinterpret_cast<T*>(tensor) + at, Results<Acc>(values).template pack<T, Count>());
    };
    const int64_t first = row * width * activation.halves() + column;
    store(tensors.pre_gradient, first, grad_gates);
    if (activation.is_gated) store(tensors.pre_gradient, first + width, grad_values);
    if (tensors.scaled_result) store(tensors.scaled_result, row * width + column, result);
    return dot;
  }

 private:
  BitsOf<Values> gates_ = {}, values_ = {};
};

}  // namespace gpuops::kernels
