// An activation and its gradient, a vector at a time.
#pragma once

#include "cpu/simd/math.h"
#include "plan/gemm/activation_math.h"

namespace gpuops::cpu {
namespace {

template <class T>
void activate_rows_as(const ActivationJob& job, int64_t begin, int64_t end) {
  using Acc = AccOf<T>;
  const int64_t width = job.width, halves = job.activation.halves();
  for (int64_t row = begin; row < end; ++row) {
    for (int64_t column = 0; column < width; column += kLanes<T>) {
      const Lanes lanes{width - column};
      Vector<Acc> values[2] = {};
      for (int half = 0; half < halves; ++half) {
        const int64_t at = row * job.source_pitch + half * width + column;
        values[half] = job.source_dtype == job.dtype ? lanes.read<T>(job.source, at)
                                                     : lanes.read<Acc>(job.source, at);
        if (job.preactivation)
          lanes.write<T>(job.preactivation, (row * halves + half) * width + column, values[half]);
      }
      with_function(job.activation.function, [&](auto tag) __attribute__((always_inline)) {
        values[0] = activated<decltype(tag)::kFunction, VectorMath<Acc>>(values[0]);
      });
      lanes.write<T>(job.result, row * width + column,
                     halves > 1 ? values[0] * values[1] : values[0]);
    }
  }
}

template <class T>
void differentiate_rows_as(const ActivationGradientJob& job, int64_t begin, int64_t end) {
  using Acc = AccOf<T>;
  const ActivationGradient& tensors = job.tensors;
  const int64_t width = job.width, halves = job.activation.halves();
  for (int64_t row = begin; row < end; ++row) {
    const Acc scale =
        tensors.row_scales ? reinterpret_cast<const Acc*>(tensors.row_scales)[row] : 1;
    Vector<Acc> dot = {};
    for (int64_t column = 0; column < width; column += kLanes<T>) {
      const Lanes lanes{width - column};
      const int64_t at = row * width + column, gate_at = row * halves * width + column;
      const auto gradient = lanes.read<T>(job.gradient, at);
      const auto gate = lanes.read<T>(tensors.preactivation, gate_at);
      const auto value =
          halves > 1 ? lanes.read<T>(tensors.preactivation, gate_at + width) : Vector<Acc>{} + 1;
      Derivatives<Vector<Acc>> found{};
      with_function(job.activation.function, [&](auto tag) __attribute__((always_inline)) {
        found =
            derivatives<decltype(tag)::kFunction, VectorMath<Acc>>(gradient * scale, gate, value);
      });
      lanes.write<T>(tensors.pre_gradient, gate_at, found.grad_gate);
      if (halves > 1) lanes.write<T>(tensors.pre_gradient, gate_at + width, found.grad_value);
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
