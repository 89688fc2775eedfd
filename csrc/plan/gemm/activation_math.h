// The activations' arithmetic, for one GPU thread or one CPU vector.
//
// Each is x times a gate. `Math` has exp2, reciprocal and abs for the type V, and for float64,
// erfc. This header includes nothing, so that cpu/simd can compile it for each instruction set.
#pragma once

namespace gpuops {
namespace {

template <class V>
struct Gate {
  V value, slope;
};

// The logistic function of u, and its slope times `u_slope`. `minus_u_log2` is -u log2(e).
template <class Math, class V>
GPUOPS_MATH Gate<V> logistic(V minus_u_log2, V u_slope) {
  using Scalar = typename Math::Scalar;
  const V value = Math::reciprocal(Scalar(1) + Math::exp2(minus_u_log2));
  return {value, (value - value * value) * u_slope};
}

// The normal distribution's. In float32 its tail is formula 7.1.26 of Abramowitz and Stegun, which
// errs by under 10^-7.
template <class Math, class V>
GPUOPS_MATH Gate<V> normal_cdf(V x) {
  using Scalar = typename Math::Scalar;
  const V bell = Math::exp2(x * x * Scalar(-kLog2E / 2)),
          density = bell * Scalar(0.3989422804014327);
  if constexpr (sizeof(Scalar) == 8) {
    return {Math::erfc(x * -0.7071067811865476) / 2, density};
  } else {
    const V t = Math::reciprocal(1.0f + 0.2316419f * Math::abs(x));
    const V tail =
        bell * t *
        (0.127414796f +
         t * (-0.142248368f + t * (0.710706871f + t * (-0.726576014f + t * 0.530702715f))));
    return {x < 0.0f ? tail : 1.0f - tail, density};
  }
}

template <ActivationFunction F, class Math, class V>
GPUOPS_MATH Gate<V> gate_of(V x) {
  using Scalar = typename Math::Scalar;
  if constexpr (F == ActivationFunction::kNone) {
    return {V{} + Scalar(1), V{}};
  } else if constexpr (F == ActivationFunction::kSilu) {
    return logistic<Math>(x * Scalar(-kLog2E), V{} + Scalar(1));
  } else if constexpr (F == ActivationFunction::kSwishOai) {
    return logistic<Math>(x * Scalar(-1.702 * kLog2E), V{} + Scalar(1.702));
  } else if constexpr (F == ActivationFunction::kGeluTanh) {
    // (1 + tanh(u / 2)) / 2 is the logistic function of u = a x + b x^3.
    constexpr double kA = 1.5957691216057308, kB = 0.044715 * kA;
    return logistic<Math>(x * (Scalar(-kA * kLog2E) + Scalar(-kB * kLog2E) * (x * x)),
                          Scalar(kA) + Scalar(3 * kB) * (x * x));
  } else {
    return normal_cdf<Math>(x);
  }
}

template <ActivationFunction F, class Math, class V>
GPUOPS_MATH V activated(V x) {
  if constexpr (F == ActivationFunction::kRelu) {
    return x < V{} ? V{} : x;  // which keeps NaN
  } else if constexpr (F == ActivationFunction::kRelu2) {
    return x < V{} ? V{} : x * x;
  } else {
    return x * gate_of<F, Math>(x).value;
  }
}

// What one value's gradient needs. Without gating, `value` is 1 and its gradient means nothing.
template <class V>
struct Derivatives {
  V result, grad_gate, grad_value;
};

template <ActivationFunction F, class Math, class V>
GPUOPS_MATH Derivatives<V> derivatives(V gradient, V x, V value) {
  const V y = activated<F, Math>(x), grad_y = gradient * value;
  if constexpr (F == ActivationFunction::kRelu) {
    return {y * value, x <= V{} ? V{} : grad_y, gradient * y};
  } else if constexpr (F == ActivationFunction::kRelu2) {
    return {y * value, x <= V{} ? V{} : grad_y * (x + x), gradient * y};
  } else {
    const Gate<V> gate = gate_of<F, Math>(x);
    return {y * value, grad_y * (gate.value + x * gate.slope), gradient * y};
  }
}

template <ActivationFunction F>
struct FunctionTag {
  static constexpr ActivationFunction kFunction = F;
};

// Calls visit(FunctionTag<function>{}), for one that is fusable.
template <class Visit>
GPUOPS_MATH void with_function(ActivationFunction function, Visit&& visit) {
  switch (function) {
    case ActivationFunction::kRelu:
      return visit(FunctionTag<ActivationFunction::kRelu>{});
    case ActivationFunction::kGelu:
      return visit(FunctionTag<ActivationFunction::kGelu>{});
    case ActivationFunction::kGeluTanh:
      return visit(FunctionTag<ActivationFunction::kGeluTanh>{});
    case ActivationFunction::kSilu:
      return visit(FunctionTag<ActivationFunction::kSilu>{});
    default:
      return visit(FunctionTag<ActivationFunction::kNone>{});
  }
}

template <class Visit>
GPUOPS_MATH void with_any_function(ActivationFunction function, Visit&& visit) {
  if (function == ActivationFunction::kRelu2)
    return visit(FunctionTag<ActivationFunction::kRelu2>{});
  if (function == ActivationFunction::kSwishOai)
    return visit(FunctionTag<ActivationFunction::kSwishOai>{});
  with_function(function, visit);
}

// For any activation. The gradients are torch.clamp's at a limit.
template <class Math, class V>
GPUOPS_MATH Derivatives<V> any_derivatives(const Activation& activation, V gradient, V x, V value) {
  using Scalar = typename Math::Scalar;
  const V limit = V{} + Scalar(activation.limit);
  V gate = x, factor = value;
  if (activation.limit != 0)
    gate = x > limit ? limit : x, factor = value > limit ? limit : value < -limit ? -limit : value;
  Derivatives<V> found{};
  with_any_function(activation.function, [&](auto tag) __attribute__((always_inline)) {
    constexpr ActivationFunction kFunction = decltype(tag)::kFunction;
    if constexpr (kFunction == ActivationFunction::kSwishOai) factor = factor + Scalar(1);
    found = derivatives<kFunction, Math>(gradient, gate, factor);
  });
  if (activation.limit == 0) return found;
  return {found.result, x <= limit ? found.grad_gate : V{},
          Math::abs(value) <= limit ? found.grad_value : V{}};
}

}  // namespace
}  // namespace gpuops
