// An activation and its gradient as passes of their own. A thread takes a vector of one row.
#include "kernels/common/pdl.h"
#include "kernels/gemm/epilogue.cuh"
#include "kernels/launch.h"

namespace gpuops::kernels {
namespace {

constexpr int kThreads = 256;

template <class T, class Source, int Count>
__global__ void __launch_bounds__(kThreads)
    activation_kernel(const __grid_constant__ ActivationJob job) {
  const auto [row, vector] =
      divide(int64_t{blockIdx.x} * kThreads + threadIdx.x, job.width / Count);
  const int halves = job.activation.halves();
  pdl_wait();
  if (row >= job.rows) return;
  const auto in = [&job, vector = vector](auto* tensor, int64_t row_start, int half) {
    using Value = std::remove_const_t<std::remove_pointer_t<decltype(tensor)>>;
    return reinterpret_cast<Pack<Value, Count>*>(const_cast<Value*>(tensor) + row_start +
                                                 half * job.width) +
           vector;
  };
  AccOf<T> acc[2][Count] = {};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (half == halves) break;
    const auto values =
        *in(reinterpret_cast<const Source*>(job.source), row * job.source_pitch, half);
#pragma unroll
    for (int i = 0; i < Count; ++i) acc[half][i] = widen(values.at[i]);
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (half == halves || !job.preactivation) break;
    *in(reinterpret_cast<T*>(job.preactivation), row * job.width * halves, half) =
        Results<AccOf<T>>(acc[half]).template pack<T, Count>();
  }
  const Results<AccOf<T>> results(acc[0]);
  results.template activate<Count>(job.activation, Results<AccOf<T>>(acc[1]));
  *in(reinterpret_cast<T*>(job.result), row * job.width, 0) = results.template pack<T, Count>();
}

// Where a column's gate and value lie in a row of the pre-activation.
GPUOPS_DEVICE int64_t place_of(const Activation& activation, int64_t width, int64_t column,
                               int half) {
  return activation.alternates() ? 2 * column + half : half * width + column;
}

// For an activation that no product's epilogue has. A thread takes one value.
template <class T, class Source>
__global__ void __launch_bounds__(kThreads)
    any_activation_kernel(const __grid_constant__ ActivationJob job) {
  using Acc = AccOf<T>;
  const auto [row, column] = divide(int64_t{blockIdx.x} * kThreads + threadIdx.x, job.width);
  const int halves = job.activation.halves();
  pdl_wait();
  if (row >= job.rows) return;
  Acc both[2] = {0, 1};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (half == halves) break;
    const int64_t place = place_of(job.activation, job.width, column, half);
    both[half] = widen(reinterpret_cast<const Source*>(job.source)[row * job.source_pitch + place]);
    if (job.preactivation)
      reinterpret_cast<T*>(job.preactivation)[row * job.width * halves + place] =
          narrow<T>(both[half]);
  }
  const Acc result =
      any_derivatives<DeviceMath<Acc>>(job.activation, Acc{0}, both[0], both[1]).result;
  reinterpret_cast<T*>(job.result)[row * job.width + column] = narrow<T>(result);
}

// Its gradient. Returns this value's part of the dot product.
template <class T>
GPUOPS_DEVICE AccOf<T> differentiate_any(const ActivationGradientJob& job, int64_t row,
                                         int64_t column, AccOf<T> gradient, AccOf<T> scale) {
  using Acc = AccOf<T>;
  const bool is_gated = job.activation.is_gated;
  const int64_t start = row * job.width * job.activation.halves();
  const int64_t gate = start + place_of(job.activation, job.width, column, 0),
                value = start + place_of(job.activation, job.width, column, 1);
  const T* const from = reinterpret_cast<const T*>(job.tensors.preactivation);
  T* const to = reinterpret_cast<T*>(job.tensors.pre_gradient);
  const auto found = any_derivatives<DeviceMath<Acc>>(
      job.activation, gradient * scale, widen(from[gate]), is_gated ? widen(from[value]) : Acc{1});
  to[gate] = narrow<T>(found.grad_gate);
  if (is_gated) to[value] = narrow<T>(found.grad_value);
  if (job.tensors.scaled_result)
    reinterpret_cast<T*>(job.tensors.scaled_result)[row * job.width + column] =
        narrow<T>(found.result * scale);
  return gradient * found.result;
}

// With dot products, rows are padded to whole spans, so that a span's threads are in one block.
template <class T, int Count>
__global__ void __launch_bounds__(kThreads)
    gradient_kernel(const __grid_constant__ ActivationGradientJob job, int64_t vectors) {
  constexpr int kPerSpan = kDotSpan / Count;
  __shared__ AccOf<T> parts[kThreads];
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const auto place = divide(thread, vectors);
  const int64_t row = place.quotient, vector = place.remainder, column = vector * Count;
  pdl_wait();
  AccOf<T> dot = 0;
  if (row < job.rows && column < job.width) {
    GradientEpilogue<T, Count> epilogue;
    const bool is_fusable = Count > 1 || job.activation.is_fusable();
    if (is_fusable) epilogue.load(job.tensors, job.activation, job.width, row, column);
    const AccOf<T> scale = epilogue.scale_of(job.tensors, row);
    const auto stored =
        reinterpret_cast<const Pack<T, Count>*>(job.gradient)[row * job.width / Count + vector];
    AccOf<T> gradient[Count];
#pragma unroll
    for (int i = 0; i < Count; ++i) gradient[i] = widen(stored.at[i]);
    if (is_fusable) {
      with_function(job.activation.function, [&](auto function) {
        dot = epilogue.finish(function, gradient, scale, job.tensors, job.activation, job.width,
                              row, column);
      });
    } else {
      dot = differentiate_any<T>(job, row, column, gradient[0], scale);
    }
  }
  if (!job.tensors.dots) return;
  parts[threadIdx.x] = dot;
  __syncthreads();
  if (row >= job.rows || threadIdx.x % kPerSpan != 0) return;
  for (int i = 1; i < kPerSpan; ++i) dot += parts[threadIdx.x + i];
  reinterpret_cast<AccOf<T>*>(job.tensors.dots)[thread / kPerSpan] = dot;
}

template <class T, class Source>
void launch_activation(const ActivationJob& job, Stream stream) {
  if (!job.activation.is_fusable())
    return launch_pdl(any_activation_kernel<T, Source>, ceil_div(job.rows * job.width, kThreads),
                      kThreads, stream, job);
  constexpr int kCount = kWidestWord / sizeof(Source);
  const bool is_aligned =
      (job.width | job.source_pitch) % kCount == 0 &&
      widest_word(address_of(job.source) | address_of(job.result)) == kWidestWord;
  launch_pdl(is_aligned ? activation_kernel<T, Source, kCount> : activation_kernel<T, Source, 1>,
             ceil_div(job.rows * job.width / (is_aligned ? kCount : 1), kThreads), kThreads, stream,
             job);
}

}  // namespace

void activate(const ActivationJob& job, Stream stream) {
  with_float_type(job.dtype, [&](auto value) {
    using T = decltype(value);
    (job.source_dtype == job.dtype ? launch_activation<T, T>
                                   : launch_activation<T, AccOf<T>>)(job, stream);
  });
}

void differentiate_activation(const ActivationGradientJob& job, Stream stream) {
  with_float_type(job.dtype, [&](auto value) {
    using T = decltype(value);
    constexpr int kCount = kWidestWord / sizeof(T);
    const bool is_aligned = job.activation.is_fusable() &&
                            widest_word(address_of(job.gradient) | job.width * sizeof(T) |
                                        address_of(job.tensors.preactivation)) == kWidestWord;
    const int64_t vectors =
        round_up(job.width, job.tensors.dots ? kDotSpan : 1) / (is_aligned ? kCount : 1);
    launch_pdl(is_aligned ? gradient_kernel<T, kCount> : gradient_kernel<T, 1>,
               ceil_div(job.rows * vectors, kThreads), kThreads, stream, job, vectors);
  });
}

}  // namespace gpuops::kernels
