// A block takes a row of logits. One pass finds its totals (online softmax), unless a product has
// left them, and a second writes its gradient.
#include <cfloat>

#include "base/word.h"
#include "kernels/common/indices.cuh"
#include "kernels/common/math.cuh"
#include "kernels/common/pdl.h"
#include "kernels/launch.h"
#include "plan/loss/head_product.h"
#include "plan/loss/loss_math.h"

namespace gpuops::kernels {
namespace {

constexpr int kLossThreads = 512, kWordsInFlight = 4;

__device__ __noinline__ void report_bad_target(int64_t target, int64_t classes) {
  if (!is_first_failure()) return;
  printf("gpuops::linear_cross_entropy: target %lld is out of range for %lld classes\n",
         static_cast<long long>(target), static_cast<long long>(classes));
  fail_stream();
}

// Calls visit(column, values) for this thread's share of a row. Whole words cover what they can:
// nothing, unless `partner` is aligned as the row is.
template <class T, class Visit>
GPUOPS_DEVICE void for_each_pack(const T* row, const T* partner, int32_t count, Visit visit) {
  constexpr int32_t kCount = kWidestWord / sizeof(T);
  const auto misalignment = [](const T* at) {
    return reinterpret_cast<uintptr_t>(at) % kWidestWord;
  };
  const int32_t to_word = (kWidestWord - misalignment(row)) % kWidestWord / sizeof(T);
  const int32_t head = misalignment(row) == misalignment(partner) ? smaller(to_word, count) : count;
  const int32_t words = (count - head) / kCount;
#pragma unroll 1
  for (int32_t first = threadIdx.x; first < words; first += kWordsInFlight * kLossThreads) {
    Word16 loaded[kWordsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kWordsInFlight; ++i) {
      const int32_t word = first + i * kLossThreads;
      if (word < words) loaded[i] = reinterpret_cast<const Word16*>(row + head)[word];
    }
#pragma unroll
    for (int i = 0; i < kWordsInFlight; ++i) {
      const int32_t word = first + i * kLossThreads;
      if (word < words) visit(head + word * kCount, bit_cast<Pack<T, kCount>>(loaded[i]));
    }
  }
  for (int32_t i = threadIdx.x; i < count - words * kCount; i += kLossThreads) {
    const int32_t column = i < head ? i : i + words * kCount;
    visit(column, Pack<T, 1>{row[column]});
  }
}

template <class Acc, class Math>
GPUOPS_DEVICE RowTotals<Acc> joined(const RowTotals<Acc>& own, const RowTotals<Acc>& other,
                                    const Math& math) {
  const Acc largest = other.largest > own.largest ? other.largest : own.largest;
  return {largest,
          own.exponentials * math.exp(own.largest - largest) +
              other.exponentials * math.exp(other.largest - largest),
          own.sum + other.sum};
}

template <class Acc, class Math>
GPUOPS_DEVICE RowTotals<Acc> join_in_block(RowTotals<Acc> own, const Math& math) {
  __shared__ RowTotals<Acc> all[kLossThreads];
  all[threadIdx.x] = own;
  __syncthreads();
  for (uint32_t gap = kLossThreads / 2; gap > 0; gap /= 2) {
    if (threadIdx.x < gap) all[threadIdx.x] = own = joined(own, all[threadIdx.x + gap], math);
    __syncthreads();
  }
  return all[0];
}

// `others` is without the target, so a confident token's loss and gradient do not cancel.
GPUOPS_DEVICE void finish_exponentials(const CrossEntropyJob& job, const RowTotals<float>& others,
                                       float target_z, LogitTotals* parts, BFloat16* stored) {
  using Math = CrossEntropyMath<DeviceMath<float>, float, false>;
  if (stored && others.sum != 0) {
    for_each_pack(stored, stored, job.classes, [&](int32_t column, auto values) {
      const float factor = Math::exp(parts[column / kLogitsPerTotal].largest - others.largest);
#pragma unroll
      for (BFloat16& each : values.at) each = narrow<BFloat16>(widen(each) * factor);
      *reinterpret_cast<decltype(values)*>(stored + column) = values;
    });
    __syncthreads();
  }
  if (threadIdx.x > 0) return;
  const int64_t row = blockIdx.x;
  const float own = Math::exp(target_z - others.largest), all = own + others.exponentials;
  reinterpret_cast<float*>(job.losses)[row] =
      others.exponentials < own ? ::log1pf(others.exponentials / own)
                                : (others.largest - target_z) + DeviceMath<float>::log(all);
  *parts = {others.largest, others.exponentials, 0, target_z};
  if (!job.row_scales) return;
  const float weight = reinterpret_cast<const float*>(job.row_weights)[row];
  job.row_scales[row] = weight / all,
  job.target_factors[row] = -weight * (others.exponentials / all);
}

template <class T, bool IsCapped>
__global__ void __launch_bounds__(kLossThreads)
    cross_entropy_kernel(const __grid_constant__ CrossEntropyJob job) {
  using Acc = AccOf<T>;
  const CrossEntropyMath<DeviceMath<Acc>, Acc, IsCapped> math(job);
  const int64_t row = blockIdx.x;
  const T* const logits = reinterpret_cast<const T*>(job.logits) + row * job.pitch;
  T* const gradient =
      job.gradient ? reinterpret_cast<T*>(job.gradient) + row * job.gradient_pitch : nullptr;
  Acc& loss = reinterpret_cast<Acc*>(job.losses)[row];
  pdl_wait();
  const int64_t target = job.targets[row];
  if (target == job.ignore_index) {
    if (threadIdx.x == 0) loss = 0;
    if (threadIdx.x == 0 && job.row_scales) job.row_scales[row] = job.target_factors[row] = 0;
    if (row >= round_up(larger(job.live.among(job.rows), 1), kLiveTokenUnit)) return;
    for (int32_t column = threadIdx.x; gradient && column < job.classes; column += kLossThreads)
      gradient[column] = narrow<T>(Acc{0});
    return;
  }
  if (target < 0 || target >= job.classes) return report_bad_target(target, job.classes);
  LogitTotals* const parts = job.totals + row * job.totals_pitch;
  const Acc target_z = job.parts ? parts[job.parts > 1 ? target / kLogitsPerTotal : 0].target_z
                                 : math.z_of(widen(logits[target]));

  // From -inf, a masked class would give NaN.
  RowTotals<Acc> own{static_cast<Acc>(sizeof(Acc) == 8 ? -DBL_MAX : -FLT_MAX), 0, 0};
  for (int32_t i = threadIdx.x; i < job.parts; i += kLossThreads)
    own = joined(own, {parts[i].largest, parts[i].exponentials, parts[i].sum}, math);
  for_each_pack(logits, logits, job.parts ? 0 : job.classes, [&](int32_t, auto values) {
    constexpr int kCount = sizeof(values) / sizeof(T);
    Acc z[kCount], largest = own.largest, exponentials = 0, sum = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      z[i] = math.z_of(widen(values.at[i]));
      largest = z[i] > largest ? z[i] : largest, sum += z[i];
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) exponentials += math.exp(z[i] - largest);
    own = {largest, own.exponentials * math.exp(own.largest - largest) + exponentials,
           own.sum + sum};
  });
  const RowTotals<Acc> totals = join_in_block(own, math);
  if constexpr (std::is_same_v<T, BFloat16> && !IsCapped) {
    if (job.has_exponentials) return finish_exponentials(job, totals, target_z, parts, gradient);
  }
  if (threadIdx.x == 0) {
    loss = math.loss(totals, DeviceMath<Acc>::log(totals.exponentials), target_z);
    if (job.parts > 1)
      *parts = {float(totals.largest), float(totals.exponentials), float(totals.sum),
                float(target_z)};
  }
  if (!gradient) return;

  const Acc inverse = 1 / totals.exponentials,
            weight = reinterpret_cast<const Acc*>(job.row_weights)[row];
  for_each_pack(logits, gradient, job.classes, [&](int32_t column, auto values) {
#pragma unroll
    for (int i = 0; i < int{sizeof(values) / sizeof(T)}; ++i) {
      const bool is_target = column + i == static_cast<int32_t>(target);
      values.at[i] =
          narrow<T>(math.gradient(widen(values.at[i]), is_target, totals.largest, inverse, weight));
    }
    *reinterpret_cast<decltype(values)*>(gradient + column) = values;
  });
}

}  // namespace

void cross_entropy(const CrossEntropyJob& job, Stream stream) {
  with_float_type(job.dtype, [&](auto value) {
    using T = decltype(value);
    launch_pdl(job.softcap ? cross_entropy_kernel<T, true> : cross_entropy_kernel<T, false>,
               job.rows, kLossThreads, stream, job);
  });
}

}  // namespace gpuops::kernels
