// The sums of a CombineJob, a vector at a time.
#pragma once

#include "cpu/simd/vector.h"

namespace gpuops::cpu {
namespace {

template <class T>
void combine_rows_as(const CombineJob& job, int64_t begin, int64_t end) {
  const auto weight_of = [&](int64_t p) -> AccOf<T> {
    if (!job.weights) return 1;
    return job.weights_are_float32 ? reinterpret_cast<const float*>(job.weights)[p]
                                   : widen(reinterpret_cast<const T*>(job.weights)[p]);
  };
  for (int64_t token = begin; token < end; ++token) {
    for (int64_t column = 0; column < job.width; column += kLanes<T>) {
      const Lanes lanes{job.width - column};
      Vector<AccOf<T>> sums = {};
      for (int64_t p = token * job.per_token; p < (token + 1) * job.per_token; ++p) {
        if (job.inverse_order[p] >= 0)
          sums += weight_of(p) * lanes.read<T>(job.rows, job.inverse_order[p] * job.width + column);
      }
      lanes.write<T>(job.result, token * job.width + column, sums);
    }
  }
}

void combine_rows(const CombineJob& job, int64_t begin, int64_t end) {
  with_float_type(job.dtype,
                  [&](auto value) { combine_rows_as<decltype(value)>(job, begin, end); });
}

}  // namespace
}  // namespace gpuops::cpu
