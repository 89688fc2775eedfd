// An activation and its gradient, a vector at a time.
#pragma once

#include "cpu/simd/math.h"
#include "plan/gemm/activation_math.h"

namespace gpuops::cpu {
namespace {

// Where a vector of gates, and their values, lie in a row of a pre-activation.
template <class Acc>
class GatePlaces {
  using V = Vector<Acc>;

 public:
  GPUOPS_INLINE GatePlaces(const Activation& activation, int64_t width, int64_t column)
      : halves_(activation.halves()),
        alternates_(activation.alternates()),
        starts_{alternates_ ? 2 * column : column,
                alternates_ ? 2 * column + kLanes<Acc> : width + column},
        lanes_{{alternates_ ? 2 * (width - column) : width - column},
               {alternates_ ? larger(2 * (width - column) - kLanes<Acc>, 0) : width - column}} {}

  // Without gating, the values are ones.
  template <class T>
  GPUOPS_INLINE void read(V (&both)[2], const char* tensor, int64_t row_start) const {
    both[1] = V{} + 1;
    for (int half = 0; half < halves_; ++half)
      both[half] = lanes_[half].template read<T>(tensor, row_start + starts_[half]);
    if (!alternates_) return;
    Acc pairs[2 * kLanes<Acc>];
    __builtin_memcpy(pairs, both, sizeof(pairs));
    for (int i = 0; i < kLanes<Acc>; ++i) both[0][i] = pairs[2 * i], both[1][i] = pairs[2 * i + 1];
  }

  template <class T>
  GPUOPS_INLINE void write(char* tensor, int64_t row_start, V gates, V values) const {
    V both[2] = {gates, values};
    if (alternates_) {
      Acc pairs[2 * kLanes<Acc>];
      for (int i = 0; i < kLanes<Acc>; ++i) pairs[2 * i] = gates[i], pairs[2 * i + 1] = values[i];
      __builtin_memcpy(both, pairs, sizeof(pairs));
    }
    for (int half = 0; half < halves_; ++half)
      lanes_[half].template write<T>(tensor, row_start + starts_[half], both[half]);
  }

 private:
  const int halves_;
  const bool alternates_;
  const int64_t starts_[2];
  const Lanes lanes_[2];
};

template <class T>
void activate_rows_as(const ActivationJob job, int64_t begin, int64_t end) {
  using Acc = AccOf<T>;
  const int64_t width = job.width, halves = job.activation.halves();
  for (int64_t row = begin; row < end; ++row) {
    for (int64_t column = 0; column < width; column += kLanes<T>) {
      const GatePlaces<Acc> places(job.activation, width, column);
      Vector<Acc> both[2];
      job.source_dtype == job.dtype
          ? places.template read<T>(both, job.source, row * job.source_pitch)
          : places.template read<Acc>(both, job.source, row * job.source_pitch);
      if (job.preactivation)
        places.template write<T>(job.preactivation, row * halves * width, both[0], both[1]);
      const auto found =
          any_derivatives<VectorMath<Acc>>(job.activation, Vector<Acc>{}, both[0], both[1]);
      Lanes{width - column}.write<T>(job.result, row * width + column, found.result);
    }
  }
}

template <class T>
void differentiate_rows_as(const ActivationGradientJob job, int64_t begin, int64_t end) {
  using Acc = AccOf<T>;
  const ActivationGradient& tensors = job.tensors;
  const int64_t width = job.width, halves = job.activation.halves();
  for (int64_t row = begin; row < end; ++row) {
    const Acc scale =
        tensors.row_scales ? reinterpret_cast<const Acc*>(tensors.row_scales)[row] : 1;
    Vector<Acc> dot = {};
    for (int64_t column = 0; column < width; column += kLanes<T>) {
      const Lanes lanes{width - column};
      const GatePlaces<Acc> places(job.activation, width, column);
      const int64_t at = row * width + column;
      const auto gradient = lanes.read<T>(job.gradient, at);
      Vector<Acc> both[2];
      places.template read<T>(both, tensors.preactivation, row * halves * width);
      const auto found =
          any_derivatives<VectorMath<Acc>>(job.activation, gradient * scale, both[0], both[1]);
      places.template write<T>(tensors.pre_gradient, row * halves * width, found.grad_gate,
                               found.grad_value);
      if (!tensors.dots) continue;
      lanes.write<T>(tensors.scaled_result, at, found.result * scale);
      dot += gradient * found.result;
      if ((column + kLanes<T>) % kDotSpan == 0 || lanes.count <= kLanes<T>) {
        reinterpret_cast<Acc*>(tensors.dots)[row * ceil_div(width, kDotSpan) + column / kDotSpan] =
            sum_of_lanes<Acc, kVectorBytes>(dot);
        dot = Vector<Acc>{};
      }
    }
  }
}

void activate_rows(const ActivationJob& job, int64_t begin, int64_t end) {
  with_float_type(job.dtype,
                  [&](auto value) { activate_rows_as<decltype(value)>(job, begin, end); });
}

void differentiate_rows(const ActivationGradientJob& job, int64_t begin, int64_t end) {
  with_float_type(job.dtype,
                  [&](auto value) { differentiate_rows_as<decltype(value)>(job, begin, end); });
}

}  // namespace
}  // namespace gpuops::cpu
