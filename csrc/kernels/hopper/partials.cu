#include "kernels/hopper/launch.h"
#include "kernels/hopper/ptx.cuh"

namespace gpuops::kernels::hopper {
namespace {

constexpr int kThreads = 128;
// Loads in flight per thread.
constexpr int kBatch = 8;
// The lanes that are left to take neighbouring columns still read a whole sector.
constexpr int kMostSharingBits = 3;

// A thread sums two neighbouring columns. With many splits, several lanes share out those of one
// pair. There are under 2^31 pairs, as the planner bounds them.
template <class T>
__global__ void __launch_bounds__(kThreads)
    partials_kernel(const __grid_constant__ GemmLaunch gemm, const float2* partials, int splits,
                    uint32_t pairs, int sharing_bits) {
  const int per_warp = kWarp >> sharing_bits, share = lane() / per_warp;
  const uint32_t pair =
      (blockIdx.x * kThreads + threadIdx.x) / kWarp * per_warp + lane() % per_warp;
  const uint32_t per_row = partial_pitch(gemm.n) / 2, m = gemm.m, batch_inner = gemm.batch_size[0];
  const uint32_t column = pair % per_row * 2, row = pair / per_row % m, entry = pair / per_row / m;
  const Matrix c = gemm.operand<T>(kC, entry % batch_inner, entry / batch_inner);
  const Matrix bias = gemm.operand<T>(kBias, entry % batch_inner, entry / batch_inner);
  take_turn();

  const bool writes = pair < pairs && share == 0;
  T addends[2] = {};
  for (int i = 0; i < 2; ++i) {
    if (writes && bias.data && column + i < gemm.n) addends[i] = *bias.at<T>(row, column + i);
  }
  float sums[2] = {};
#pragma unroll 1
  for (int first = share; first < splits; first += kBatch << sharing_bits) {
    float2 held[kBatch] = {};
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      const int split = first + (b << sharing_bits);
      if (pair < pairs && split < splits) held[b] = partials[split * pairs + pair];
    }
#pragma unroll
    for (const float2& part : held) sums[0] += part.x, sums[1] += part.y;
  }
  for (int i = 0; i < 2; ++i) {
    for (int gap = kWarp / 2; gap >= per_warp; gap /= 2)
      sums[i] += __shfl_xor_sync(~0u, sums[i], gap);
    if (writes && column + i < gemm.n)
      *c.at<T>(row, column + i) = narrow<T>(sums[i] + widen(addends[i]));
  }
}

}  // namespace

void sum_partials(const GemmLaunch& gemm, const float* partials, int splits, Stream stream) {
  const auto pairs = static_cast<uint32_t>(gemm.batch() * gemm.m * partial_pitch(gemm.n) / 2);
  const int sharing_bits = smaller(ceil_log2(ceil_div(splits, kBatch)), kMostSharingBits);
  launch_overlapping(gemm.number == Number::kFloat16    ? partials_kernel<Float16>
                     : gemm.number == Number::kBFloat16 ? partials_kernel<BFloat16>
                                                        : partials_kernel<float>,
                     {ceil_div(pairs << sharing_bits, kThreads), kThreads}, stream, gemm,
                     reinterpret_cast<const float2*>(partials), splits, pairs, sharing_bits);
}

}  // namespace gpuops::kernels::hopper
