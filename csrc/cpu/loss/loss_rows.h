// The rows of a CrossEntropyJob, a vector at a time. A row's later passes find it in the cache.
#pragma once

#include "cpu/simd/math.h"
#include "plan/loss/loss_math.h"

namespace gpuops::cpu {
namespace {

template <class T, bool IsCapped>
void cross_entropy_of_row(const CrossEntropyJob job, int64_t row) {
  using Acc = AccOf<T>;
  using V = Vector<Acc>;
  // Summed in one run, a long row's small terms would vanish beside its largest.
  constexpr int64_t kStretch = 64 * kLanes<T>;
  const CrossEntropyMath<VectorMath<Acc>, V, IsCapped> math(job);
  const T* const logits = reinterpret_cast<const T*>(job.logits) + row * job.pitch;
  const int64_t whole = job.classes / kLanes<T> * kLanes<T>, rest = job.classes - whole;
  const V last = load_first(logits + whole, rest), target = V{} + widen(logits[job.targets[row]]);
  const V last_z = math.z_of(last), target_z = math.z_of(target);

  V largest = target_z;
  for (int64_t column = 0; column < whole; column += kLanes<T>) {
    const V z = math.z_of(load(logits + column));
    largest = z > largest ? z : largest;
  }
  RowTotals<Acc> totals{largest[0], 0, 0};
  for (int i = 0; i < kLanes<T>; ++i) {
    if (largest[i] > totals.largest) totals.largest = largest[i];
    if (i < rest && last_z[i] > totals.largest) totals.largest = last_z[i];
  }

  double exponentials = 0, sum = 0;
  for (int64_t first = 0; first < whole; first += kStretch) {
    V some_exponentials = {}, some_sums = {};
    for (int64_t column = first; column < smaller(first + kStretch, whole); column += kLanes<T>) {
      const V z = math.z_of(load(logits + column));
      some_exponentials += math.exp(z - totals.largest), some_sums += z;
    }
    exponentials += sum_of_lanes<Acc, kVectorBytes>(some_exponentials);
    sum += sum_of_lanes<Acc, kVectorBytes>(some_sums);
  }
  const V last_exponentials = math.exp(last_z - totals.largest);
  for (int i = 0; i < rest; ++i) exponentials += last_exponentials[i], sum += last_z[i];
  totals.sum = sum;
  reinterpret_cast<Acc*>(job.losses)[row] =
      math.loss(totals, __builtin_log(exponentials), target_z[0]);
  if (!job.gradient) return;

  T* const gradient = reinterpret_cast<T*>(job.gradient) + row * job.gradient_pitch;
  const Acc inverse = 1 / exponentials, weight = reinterpret_cast<const Acc*>(job.row_weights)[row];
  for (int64_t column = 0; column < whole; column += kLanes<T>)
    store(gradient + column,
          math.gradient(load(logits + column), false, totals.largest, inverse, weight));
  store_first(gradient + whole, rest, math.gradient(last, false, totals.largest, inverse, weight));
  gradient[job.targets[row]] =
      narrow<T>(math.gradient(target, true, totals.largest, inverse, weight)[0]);
}

// For a row whose target is one of its classes.
void cross_entropy_row(const CrossEntropyJob& job, int64_t row) {
  with_float_type(job.dtype, [&](auto value) {
    job.softcap ? cross_entropy_of_row<decltype(value), true>(job, row)
                : cross_entropy_of_row<decltype(value), false>(job, row);
  });
}

}  // namespace
}  // namespace gpuops::cpu
