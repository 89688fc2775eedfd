// The second kernel of a product whose K is split.
#include "base/word.h"
#include "kernels/common/pdl.h"
#include "kernels/gemm/epilogue.cuh"
#include "kernels/launch.h"

namespace gpuops::kernels {
namespace {

constexpr int kThreads = 128;
// Loads in flight per thread.
constexpr int kBatch = 8;
// The threads that are left to take neighbouring columns still read a whole cache line.
constexpr int kMaxSharingBits = 3;

// A thread sums two neighbouring columns. With many splits, several threads share out those of one
// pair. There are under 2^31 pairs, as the planners bound them.
template <class T>
__global__ void __launch_bounds__(kThreads)
    partials_kernel(const __grid_constant__ GemmLaunch gemm, const char* partials, int splits,
                    uint32_t pairs, int sharing_bits) {
  using Pair = Pack<AccOf<T>, 2>;
  __shared__ Pair shares[kThreads];
  const uint32_t per_block = kThreads >> sharing_bits, share = threadIdx.x / per_block;
  const uint32_t pair = blockIdx.x * per_block + threadIdx.x % per_block;
  const uint32_t per_row = partial_pitch(gemm.n) / 2, m = gemm.m, batch_inner = gemm.batch_size[0];
  const uint32_t column = pair % per_row * 2, row = pair / per_row % m, entry = pair / per_row / m;
  const Matrix c = gemm.operand<T>(kC, entry % batch_inner, entry / batch_inner);
  const Matrix bias = gemm.operand<T>(kBias, entry % batch_inner, entry / batch_inner);
  pdl_wait();

  const bool writes = pair < pairs && share == 0;
  T addends[2] = {};
  for (int i = 0; i < 2; ++i) {
    if (writes && bias.data && column + i < gemm.n) addends[i] = *bias.at<T>(row, column + i);
  }
  Pair sums = {};
  const auto add = [&sums](const Pair& part) {
    sums.at[0] += part.at[0], sums.at[1] += part.at[1];
  };
#pragma unroll 1
  for (int first = share; first < splits; first += kBatch << sharing_bits) {
    Pair held[kBatch] = {};
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      const int split = first + (b << sharing_bits);
      if (pair < pairs && split < splits)
        held[b] = reinterpret_cast<const Pair*>(partials)[split * pairs + pair];
    }
#pragma unroll
    for (const Pair& part : held) add(part);
  }
  if (sharing_bits > 0) {
    shares[threadIdx.x] = sums;
    __syncthreads();
  }
  if (!writes) return;
  for (uint32_t other = per_block; other < kThreads; other += per_block)
    add(shares[other + threadIdx.x]);
  const auto results = apply_epilogue(sums.at, true, [&addends](int i) { return addends[i]; });
  for (int i = 0; i < 2; ++i) {
    if (column + i < gemm.n)
      results.template store<T>(i, c, gemm.has_accumulator_result(), row, column + i);
  }
}

}  // namespace

void sum_partials(const GemmLaunch& gemm, const char* partials, int splits, Stream stream) {
  const auto pairs = static_cast<uint32_t>(gemm.batch() * gemm.m * partial_pitch(gemm.n) / 2);
  const int sharing_bits = smaller(ceil_log2(ceil_div(splits, kBatch)), kMaxSharingBits);
  with_float_type(gemm.dtypes[kA], [&](auto value) {
    launch_pdl(partials_kernel<decltype(value)>, ceil_div(pairs << sharing_bits, kThreads),
               kThreads, stream, gemm, partials, splits, pairs, sharing_bits);
  });
}

}  // namespace gpuops::kernels
