#include "kernels/hopper/dependent_launch.cuh"
#include "kernels/hopper/launch.h"

namespace gpuops::kernels::hopper {
namespace {

constexpr int kThreads = 128;
// Loads in flight per thread. Few threads have work, so each must hide its own latency.
constexpr int kBatch = 16;

// A thread sums two neighbouring columns. There are under 2^31 pairs, as the planner bounds them.
template <class T>
__global__ void __launch_bounds__(kThreads)
    partials_kernel(const __grid_constant__ GemmLaunch gemm, const float2* partials, int splits,
                    uint32_t pairs) {
  const uint32_t pair = blockIdx.x * kThreads + threadIdx.x;
  const uint32_t per_row = partial_pitch(gemm.n) / 2, m = gemm.m, batch_inner = gemm.batch_size[0];
  const uint32_t column = pair % per_row * 2, row = pair / per_row % m, entry = pair / per_row / m;
  const Matrix c = gemm.operand<T>(kC, entry % batch_inner, entry / batch_inner);
  const Matrix bias = gemm.operand<T>(kBias, entry % batch_inner, entry / batch_inner);
  wait_for_earlier_kernel();
  let_next_kernel_start();
  if (pair >= pairs) return;

  float sums[2] = {}, addends[2] = {};
  for (int i = 0; i < 2; ++i) {
    if (bias.data && column + i < gemm.n) addends[i] = widen(*bias.at<T>(row, column + i));
  }
  for (int first = 0; first < splits; first += kBatch) {
    float2 held[kBatch] = {};
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      if (first + b < splits) held[b] = partials[(first + b) * pairs + pair];
    }
#pragma unroll
    for (const float2& part : held) sums[0] += part.x, sums[1] += part.y;
  }
  for (int i = 0; i < 2; ++i) {
    if (column + i < gemm.n) *c.at<T>(row, column + i) = narrow<T>(sums[i] + addends[i]);
  }
}

}  // namespace

void sum_partials(const GemmLaunch& gemm, const float* partials, int splits, Stream stream) {
  const auto pairs = static_cast<uint32_t>(gemm.batch() * gemm.m * partial_pitch(gemm.n) / 2);
  launch_dependent(gemm.number == Number::kFloat16    ? partials_kernel<Float16>
                   : gemm.number == Number::kBFloat16 ? partials_kernel<BFloat16>
                                                      : partials_kernel<float>,
                   {ceil_div(pairs, kThreads), kThreads}, stream, gemm,
                   reinterpret_cast<const float2*>(partials), splits, pairs);
}

}  // namespace gpuops::kernels::hopper
