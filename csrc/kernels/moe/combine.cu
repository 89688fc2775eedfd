// Sums each token's rows. A thread takes one vector of the result, so the order is fixed.
#include "kernels/common/pdl.h"
#include "kernels/gemm/epilogue.cuh"
#include "kernels/launch.h"

namespace gpuops::kernels {
namespace {

constexpr int kThreads = 128;
// Rows that a thread has in flight.
constexpr int kBatch = 8;

template <class T, class Weight, int Count>
__global__ void __launch_bounds__(kThreads) combine_kernel(const __grid_constant__ CombineJob job) {
  using Values = Pack<T, Count>;
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x, vectors = job.width / Count;
  const auto [token, vector] = divide(thread, vectors);
  pdl_wait();
  if (token >= job.tokens) return;
  AccOf<T> acc[Count] = {};
  const int64_t end = (token + 1) * job.per_token;
#pragma unroll 1
  for (int64_t first = token * job.per_token; first < end; first += kBatch) {
    // Nothing is used until the whole batch has been asked for.
    int32_t inverse_order[kBatch];
    Weight weights[kBatch];
    BitsOf<Values> rows[kBatch];
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      inverse_order[b] = first + b < end ? job.inverse_order[first + b] : -1;
      weights[b] = job.weights && first + b < end
                       ? reinterpret_cast<const Weight*>(job.weights)[first + b]
                       : narrow<Weight>(AccOf<Weight>{1});
    }
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      const auto* const row =
          reinterpret_cast<const BitsOf<Values>*>(job.rows) + inverse_order[b] * vectors;
      rows[b] = inverse_order[b] < 0 ? BitsOf<Values>{} : row[vector];
    }
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      const AccOf<T> weight = inverse_order[b] < 0 ? 0 : widen(weights[b]);
      const Values row = bit_cast<Values>(rows[b]);
#pragma unroll
      for (int i = 0; i < Count; ++i) acc[i] += weight * widen(row.at[i]);
    }
  }
  reinterpret_cast<Values*>(job.result)[thread] = Results<AccOf<T>>(acc).template pack<T, Count>();
}

}  // namespace

void combine(const CombineJob& job, Stream stream) {
  with_float_type(job.dtype, [&](auto value) {
    using T = decltype(value);
    constexpr int kCount = kWidestWord / sizeof(T);
    const bool is_aligned = job.width % kCount == 0;
    const auto start = [&](auto weight) {
      using Weight = decltype(weight);
      launch_pdl(is_aligned ? combine_kernel<T, Weight, kCount> : combine_kernel<T, Weight, 1>,
                 ceil_div(job.tokens * job.width / (is_aligned ? kCount : 1), kThreads), kThreads,
                 stream, job);
    };
    job.weights_are_float32 ? start(float{}) : start(T{});
  });
}

}  // namespace gpuops::kernels
