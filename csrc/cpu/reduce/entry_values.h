// The values of an EntryJob, a vector at a time.
#pragma once

#include "cpu/reduce/entry_reader.h"
#include "cpu/simd/math.h"
#include "plan/reduce/reducer.h"

namespace gpuops::cpu {
namespace {

constexpr int64_t kBatchEntries = 512, kEntriesAhead = 8, kMaxPrefetchedBytes = 1024;

struct Entry {
  int64_t group, row, weight_row;
};

template <EntryValue E, class T>
GPUOPS_INLINE Vector<AccOf<T>> entry_term(const EntryJob& job, Entry entry, int64_t column,
                                          Lanes lanes, AccOf<T> weight) {
  using V = Vector<AccOf<T>>;
  using Term = EntryTerm<E, T, VectorMath<AccOf<T>>, V>;
  using Own = typename Term::Own;
  return Term::of(read<T>(job.gathered[0], entry.row, column, lanes),
                  Term::kGathersTwo ? read<T>(job.gathered[1], entry.row, column, lanes) : V{},
                  read<Own>(job.own[0], entry.group, column, lanes),
                  Term::kOwnsTwo ? read<Own>(job.own[1], entry.group, column, lanes) : V{}, weight);
}

template <EntryValue E, class T>
GPUOPS_INLINE AccOf<T> head_dot(const EntryJob& job, Entry entry, int64_t head) {
  using Acc = AccOf<T>;
  const Acc weight =
      E == EntryValue::kDot ? 1 : job.sign * weight_of<T>(job.weights, entry.weight_row, head);
  const int64_t end = (head + 1) * job.weights.head_width;
  Vector<Acc> sums = {};
  for (int64_t column = end - job.weights.head_width; column < end; column += kLanes<T>)
    sums += entry_term<E, T>(job, entry, column, {end - column}, weight);
  const bool is_scaled = E == EntryValue::kDot && job.own[1].data;
  return sum_of_lanes<Acc, kVectorBytes>(sums) *
         (is_scaled ? *job.own[1].at<Acc>(entry.group, 0) : job.sign);
}

template <EntryValue E, class T>
GPUOPS_INLINE void store_value(const EntryJob& job, Entry entry, int64_t heads) {
  if constexpr (E == EntryValue::kGroup) {
    reinterpret_cast<int32_t*>(job.result)[entry.weight_row] = static_cast<int32_t>(entry.group);
  } else if constexpr (E == EntryValue::kDot || E == EntryValue::kWinnersDot) {
    for (int64_t head = 0, at = entry.weight_row * heads; head < heads; ++head, ++at) {
      const AccOf<T> dot = entry.row < 0 ? 0 : head_dot<E, T>(job, entry, head);
      if (job.weights.are_float32) {
        reinterpret_cast<float*>(job.result)[at] = static_cast<float>(dot);
      } else {
        reinterpret_cast<T*>(job.result)[at] = narrow<T>(dot);
      }
    }
  } else {
    for (int64_t column = 0; column < job.width; column += kLanes<T>) {
      const Lanes lanes{job.width - column};
      lanes.write<T>(
          job.result, entry.weight_row * job.width + column,
          entry.row < 0 ? Vector<AccOf<T>>{} : entry_term<E, T>(job, entry, column, lanes, 1));
    }
  }
}

template <EntryValue E, class T>
__attribute__((noinline)) void compute_entries_as(const EntryJob& shared_job, int64_t group,
                                                  int64_t begin, int64_t end) {
  const EntryJob job = shared_job;  // which no store can change
  const Entries& entries = job.entries;
  const int64_t heads = job.width / job.weights.head_width;
  const int64_t prefetched =
      entries.rows.has_index() ? smaller(job.width * int64_t{sizeof(T)}, kMaxPrefetchedBytes) : 0;
  const auto end_of = [&](int64_t g) {
    return g < entries.groups.count ? entries.groups.end(g) : end;
  };
  int32_t rows[kBatchEntries + kEntriesAhead], weight_rows[kBatchEntries];
  for (int64_t first = begin, group_end = end_of(group); first < end; first += kBatchEntries) {
    const int64_t count = smaller(kBatchEntries, end - first);
    const int64_t known =
        std::clamp<int64_t>(entries.in_groups() - first, 0, count + kEntriesAhead);
    find_rows(rows, entries.rows, first, known);
    std::fill(rows + known, rows + count + kEntriesAhead, -1);
    find_rows(weight_rows, entries.weight_rows, first, count);
    for (int64_t e = 0; e < count; ++e) {
      while (group_end <= first + e) group_end = end_of(++group);
      prefetch_row(job.gathered[0], rows[e + kEntriesAhead], prefetched, prefetched - 1);
      if (weight_rows[e] >= 0) store_value<E, T>(job, {group, rows[e], weight_rows[e]}, heads);
    }
  }
}

void compute_entries(const EntryJob& job, int64_t first_group, int64_t begin, int64_t end) {
  with_float_type(job.dtype, [&](auto value) {
    using T = decltype(value);
    switch (job.value) {
      case EntryValue::kGroup:
        return compute_entries_as<EntryValue::kGroup, float>(job, first_group, begin, end);
      case EntryValue::kDot:
        return compute_entries_as<EntryValue::kDot, T>(job, first_group, begin, end);
      case EntryValue::kWinnersDot:
        return compute_entries_as<EntryValue::kWinnersDot, T>(job, first_group, begin, end);
      case EntryValue::kSoftmax:
        return compute_entries_as<EntryValue::kSoftmax, T>(job, first_group, begin, end);
      case EntryValue::kSoftmaxGradient:
        return compute_entries_as<EntryValue::kSoftmaxGradient, T>(job, first_group, begin, end);
    }
  });
}

}  // namespace
}  // namespace gpuops::cpu
