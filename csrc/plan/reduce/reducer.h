// The arithmetic of plan/reduce/segments.h, for one GPU thread or one CPU vector.
//
// `Math` has exp2 for the type V. This header includes nothing, so that cpu/simd can compile it for
// each instruction set.
#pragma once

namespace gpuops {
namespace {

// Some of a group's entries, reduced. The tally counts them, or the ties, or sums exponentials.
template <class V>
struct Partial {
  V value, tally;
};

// NaN wins.
template <class V>
GPUOPS_MATH V maximum(V a, V b) {
  return ((b > a) | (b != b)) ? b : a;
}

template <class V>
GPUOPS_MATH V if_wins(V term, V largest, V prize) {
  return ((term == largest) | (term != term)) ? prize : V{};
}

template <class Math, class V>
GPUOPS_MATH V exponential(V x) {
  return Math::exp2(x * typename Math::Scalar(kLog2E));
}

template <Reduction R, class T, class Math, class V>
struct Reducer {
  using Stored = T;
  using Acc = AccOf<T>;
  using Value = V;
  using Gathered = std::conditional_t<R == Reduction::kWinners, Acc, T>;
  static constexpr bool kStoresAccumulators = has_accumulator_result(R);
  using Result = std::conditional_t<kStoresAccumulators, Acc, T>;

  static constexpr bool kGathersTwo = R == Reduction::kWinners || R == Reduction::kProducts;
  static constexpr bool kOwnsInTerm = R == Reduction::kWinners;
  static constexpr bool kOwnsInFinish = R == Reduction::kTies;
  // Then each column has its own tally, which is a second row of the result.
  static constexpr bool kTalliesColumns = R == Reduction::kTies || R == Reduction::kSoftmax;
  static constexpr bool kSeeksLargest = R == Reduction::kExtreme || kTalliesColumns;
  static constexpr bool kIsSigned = kSeeksLargest || R == Reduction::kWinners;
  static constexpr Acc kLowest = -__builtin_huge_valf();

  static GPUOPS_MATH Partial<V> none() { return {kSeeksLargest ? V{} + kLowest : V{}, V{}}; }

  // The weight has the sign in it.
  static GPUOPS_MATH Partial<V> term(V first, V second, V own, Acc weight) {
    const V one = V{} + Acc{1};
    if constexpr (R == Reduction::kWinners) {
      return {if_wins(weight * own, first, weight * second), one};
    } else if constexpr (R == Reduction::kProducts) {
      return {first * second, one};
    } else {
      return {R == Reduction::kSoftmax ? first : weight * first, one};
    }
  }

  static GPUOPS_MATH Partial<V> join(Partial<V> a, Partial<V> b) {
    const V value = kSeeksLargest ? maximum(a.value, b.value) : a.value + b.value;
    if constexpr (R == Reduction::kTies) {
      return {value, if_wins(a.value, value, a.tally) + if_wins(b.value, value, b.tally)};
    } else if constexpr (R == Reduction::kSoftmax) {
      const auto a_leads = a.value > b.value;
      // Two infinities have no difference.
      const V gap = a.value == b.value ? V{} : (a_leads ? b.value : a.value) - value;
      return {value, (a_leads ? a.tally : b.tally) +
                         (a_leads ? b.tally : a.tally) * exponential<Math>(gap)};
    } else {
      return {value, a.tally + b.tally};
    }
  }

  static GPUOPS_MATH Partial<V> finish(Partial<V> all, V own, const SegmentJob& job) {
    const Acc sign = job.sign;
    if constexpr (R == Reduction::kSum) {
      return {job.divides ? all.value / maximum(all.tally, V{} + Acc{1}) : all.value, V{}};
    } else if constexpr (R == Reduction::kExtreme) {
      return {all.tally > V{} ? sign * all.value : V{}, V{}};
    } else if constexpr (R == Reduction::kTies) {
      const V extra = all.value == V{} ? V{} + Acc(job.ties_with_zero) : V{};
      return {all.value, sign * own / (all.tally + extra)};
    } else if constexpr (R == Reduction::kSoftmax) {
      // As in torch.softmax, one +inf makes the whole group NaN.
      const auto is_void = all.value == kLowest;
      return {is_void ? V{} : all.value, is_void ? V{} : (all.value * Acc{0} + Acc{1}) / all.tally};
    } else {
      return all;
    }
  }
};

// The partials of Count neighbours. They share one tally where they can, which spares registers.
template <class Reducer, int Count>
struct Partials {
  using V = typename Reducer::Value;
  static constexpr int kTallies = Reducer::kTalliesColumns ? Count : 1;
  V values[Count], tallies[kTallies];

  GPUOPS_MATH Partial<V> at(int i) const { return {values[i], tallies[i % kTallies]}; }

  // Of those that share a tally, the last one sets it.
  GPUOPS_MATH void set(int i, Partial<V> partial) {
    values[i] = partial.value;
    if (i >= Count - kTallies) tallies[i % kTallies] = partial.tally;
  }

  GPUOPS_MATH void clear() {
    for (int i = 0; i < Count; ++i) set(i, Reducer::none());
  }

  // Call it for each i in turn.
  GPUOPS_MATH void join(int i, Partial<V> later) { set(i, Reducer::join(at(i), later)); }
};

// One column of an EntryJob. A dot product sums these.
template <EntryValue E, class T, class Math, class V>
struct EntryTerm {
  using Own = std::conditional_t<E == EntryValue::kDot, T, AccOf<T>>;
  static constexpr bool kGathersTwo = E == EntryValue::kSoftmaxGradient;
  static constexpr bool kOwnsTwo = E == EntryValue::kWinnersDot || E == EntryValue::kSoftmax;

  static GPUOPS_MATH V of(V first, V second, V own, V own_second, AccOf<T> weight) {
    if constexpr (E == EntryValue::kDot) return first * own;
    if constexpr (E == EntryValue::kWinnersDot)
      return if_wins(weight * first, own, first * own_second);
    if constexpr (E == EntryValue::kSoftmax) return exponential<Math>(first - own) * own_second;
    if constexpr (E == EntryValue::kSoftmaxGradient) return first * (second - own);
  }
};

}  // namespace
}  // namespace gpuops
