// The runs of a TableSumJob, a vector at a time. One thread sums a whole run, in order.
#pragma once

#include "cpu/reduce/entry_reader.h"
#include "cpu/simd/math.h"
#include "plan/tables/optimizer_math.h"

namespace gpuops::cpu {
namespace {

template <class T>
class RunSummer {
  using Acc = AccOf<T>;
  using V = Vector<Acc>;
  static constexpr int64_t kTermsAhead = 12, kMaxAheadBytes = 1024;
  // A band of so many vectors stays in registers.
  static constexpr int kMaxBand = 8;

 public:
  RunSummer(const TableSumJob& job, uint32_t number)
      : job_(job),
        table_(job.tables[number]),
        optimizer_(job.update, table_.rate),
        ahead_bytes_(smaller(table_.width * int64_t{sizeof(T)}, kMaxAheadBytes)),
        sums_(reinterpret_cast<Acc*>(thread_scratch((table_.width + kLanes<T>)*sizeof(Acc)))) {}

  // Takes this table's runs that start in [first, end), and returns where they end.
  __attribute__((noinline)) int64_t sum(int64_t first, int64_t end) const {
    const RunSummer own_copy = *this;  // which no store can change
    while (first < end && own_copy.has(first)) {
      int64_t last = first + 1;
      while (last < job_.count && job_.keys[last] == job_.keys[first]) ++last;
      for (int64_t column = 0; column < table_.width; column += kMaxBand * kLanes<T>)
        own_copy.template sum_band<kMaxBand>(first, last, column);
      own_copy.finish(first);
      first = last;
    }
    return first;
  }

 private:
  GPUOPS_INLINE uint32_t row_at(int64_t position) const {
    return job_.keys[position] - table_.first_key;
  }
  GPUOPS_INLINE bool has(int64_t position) const {
    return position < job_.count && row_at(position) < table_.rows;
  }
  GPUOPS_INLINE uint32_t term_of(int32_t entry) const {
    return (job_.labels ? job_.labels[entry] : entry) - table_.first_label;
  }

  GPUOPS_INLINE void prefetch_for(int64_t position) const {
    if (!has(position)) return;
    prefetch_row(table_.terms, term_of(job_.order[position]), ahead_bytes_, ahead_bytes_ - 1);
    if (job_.update.rule == RowRule::kStoreCompact ||
        job_.keys[position] == job_.keys[position - 1])
      return;
    const auto pitch = static_cast<uint32_t>(table_.width * sizeof(T));
    prefetch_row({table_.target, pitch}, row_at(position), ahead_bytes_, ahead_bytes_ - 1);
    for (int s = 0; s < optimizer_.states(); ++s)
      prefetch_row({table_.states[s], pitch}, row_at(position), ahead_bytes_, ahead_bytes_ - 1);
    if (job_.update.rule == RowRule::kRowwiseAdagrad)
      __builtin_prefetch(table_.states[0] + row_at(position) * sizeof(Acc));
  }

  // The band has up to Count vectors, of which the last may be short.
  template <int Count>
  GPUOPS_INLINE void sum_band(int64_t first, int64_t end, int64_t column) const {
    const int64_t width = table_.width - column;
    if constexpr (Count > 1) {
      if (width <= (Count - 1) * kLanes<T>) return sum_band<Count - 1>(first, end, column);
    }
    V sums[Count] = {};
    for (int64_t position = first; position < end; ++position) {
      if (column == 0) prefetch_for(position + kTermsAhead);
      const int32_t entry = job_.order[position];
      const Acc factor = job_.factors ? reinterpret_cast<const Acc*>(job_.factors)[entry] : 1;
      const uint32_t term = term_of(entry);
#pragma GCC unroll 8
      for (int i = 0; i < Count; ++i) {
        const Lanes lanes{i + 1 < Count ? kLanes<T> : width - i * kLanes<T>};
        sums[i] += factor * read<T>(table_.terms, term, column + i * kLanes<T>, lanes);
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < Count; ++i) store(sums_ + column + i * kLanes<T>, sums[i]);
  }

  GPUOPS_INLINE void finish(int64_t position) const {
    const RowRule rule = job_.update.rule;
    int64_t row = row_at(position);
    if (rule == RowRule::kStoreCompact) {
      const int64_t run = job_.runs[position] - 1 - table_.first_run;
      table_.distinct_ids[run] = std::exchange(row, run);
    }
    if (rule != RowRule::kStore && rule != RowRule::kStoreCompact) return update(row);
    convert_row(reinterpret_cast<T*>(table_.target) + row * table_.width, sums_, table_.width);
  }

  GPUOPS_INLINE void update(int64_t row) const {
    const int64_t width = table_.width;
    const int states = optimizer_.states();
    Acc row_sum = 0;
    if (states == 0 && width > 0) {
      V squares = {};
      for (int64_t column = 0; column < width; column += kLanes<T>)
        squares += load(sums_ + column) * load(sums_ + column);
      row_sum = reinterpret_cast<Acc*>(table_.states[0])[row] +=
          sum_of_lanes<Acc, kVectorBytes>(squares) / width;
    }
    for (int64_t column = 0, at = row * width; column < width;
         column += kLanes<T>, at += kLanes<T>) {
      const Lanes lanes{width - column};
      V parameter = lanes.read<T>(table_.target, at);
      V first = states > 0 ? lanes.read<T>(table_.states[0], at) : V{} + row_sum;
      V second = states > 1 ? lanes.read<T>(table_.states[1], at) : V{};
      optimizer_.step(load(sums_ + column), parameter, first, second);
      lanes.write<T>(table_.target, at, parameter);
      if (states > 0) lanes.write<T>(table_.states[0], at, first);
      if (states > 1) lanes.write<T>(table_.states[1], at, second);
    }
  }

  const TableSumJob job_;
  const SummedTable table_;
  const Optimizer<T, VectorMath<Acc>, V> optimizer_;
  const int64_t ahead_bytes_;
  Acc* const sums_;
};

// The runs that start in [first, end).
void sum_runs(const TableSumJob& job, int64_t first, int64_t end) {
  while (first > 0 && first < end && job.keys[first] == job.keys[first - 1]) ++first;
  with_float_type(job.dtype, [&](auto value) {
    while (first < end && uint32_t(job.keys[first]) != job.key_count) {
      const uint32_t table = table_of_key(job.tables, job.table_count, job.keys[first]);
      first = RunSummer<decltype(value)>(job, table).sum(first, end);
    }
  });
}

}  // namespace
}  // namespace gpuops::cpu
