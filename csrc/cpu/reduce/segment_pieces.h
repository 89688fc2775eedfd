// The reductions of a SegmentJob.
//
// A batch has looked up its rows and weights, so the loop over entries only loads and adds. A band
// of columns stays in registers for a whole piece.
#pragma once

#include "cpu/reduce/piece_batch.h"
#include "cpu/simd/math.h"
#include "plan/reduce/reducer.h"

namespace gpuops::cpu {
namespace {

// Enough bytes in flight to hide memory's latency.
constexpr int64_t kGatheredBytesAhead = 8192;

template <Reduction R, class T>
class PieceReducer {
  using Acc = AccOf<T>;
  using V = Vector<Acc>;
  using Rule = Reducer<R, T, VectorMath<Acc>, V>;
  using Gathered = typename Rule::Gathered;
  // AVX-512 has twice the registers. Each width is more code, so only float32 gets them all.
  static constexpr int kMaxSumWidth = kVectorBytes == 64 && std::is_same_v<T, float> ? 16 : 8;
  static constexpr int kMaxBandWidth = R == Reduction::kSum       ? kMaxSumWidth
                                       : R == Reduction::kExtreme ? 4
                                                                  : 2;

 public:
  GPUOPS_INLINE PieceReducer(const SegmentJob& job, char* partials)
      : job_(job), partials_(partials) {}

  void reduce(const SegmentShare& share) const {
    for (PieceBatch batch(job_.entries, share); batch.advance();) reduce_batch(batch);
  }

  void join(int64_t group) const {
    const int64_t start = job_.entries.groups.start(group), end = job_.entries.groups.end(group);
    for (int64_t column = 0; column < job_.width; column += kLanes<T>) {
      const Lanes lanes{job_.width - column};
      Partial<V> all = Rule::none();
      for (int64_t first = start; first < end; first += kPieceEntries) {
        const char* const held = partial(partial_number(start, first));
        all = Rule::join(
            all, {lanes.read<Acc>(held, column), lanes.read<Acc>(held, job_.width + column)});
      }
      finish(all, group, column, lanes);
    }
  }

 private:
  GPUOPS_INLINE char* partial(int64_t number) const {
    return partials_ + number * 2 * job_.width * sizeof(Acc);
  }

  GPUOPS_INLINE void finish(Partial<V> all, int64_t group, int64_t column, Lanes lanes) const {
    using Result = typename Rule::Result;
    const V own = Rule::kOwnsInFinish ? read<T>(job_.own[0], group, column, lanes) : V{};
    all = Rule::finish(all, own, job_);
    const int64_t at =
        group * ((Rule::kTalliesColumns ? 2 : 1) * job_.width + job_.result_gap) + column;
    lanes.write<Result>(job_.result, at, all.value);
    if (Rule::kTalliesColumns) lanes.write<Result>(job_.result, at + job_.width, all.tally);
  }

  void reduce_batch(PieceBatch& batch) const {
    const auto& [stored, are_float32, head_width] = job_.weights;
    const Acc sign = Rule::kIsSigned ? job_.sign : 1;
    const int64_t bands = ceil_div(head_width, kMaxBandWidth * kLanes<T>);
    const int64_t band_width = round_up(ceil_div(head_width, bands), kLanes<T>);
    Acc weights[kPieceEntries];
    for (int64_t head = 0, end = head_width; end <= job_.width; ++head, end += head_width) {
      if (stored.data) {
        are_float32 ? batch.find_weights<float>(weights, stored, head, sign)
                    : batch.find_weights<T>(weights, stored, head, sign);
      } else if (R != Reduction::kSum) {
        std::fill_n(weights, batch.entries, sign);
      }
      for (int64_t column = end - head_width; column < end; column += band_width)
        reduce_band<kMaxBandWidth>(batch, weights, column, smaller(band_width, end - column));
    }
  }

  // The band has up to Count vectors, of which the last may be short.
  template <int Count>
  void reduce_band(const PieceBatch& batch, const Acc* weights, int64_t column,
                   int64_t width) const {
    if constexpr (Count > 1) {
      if (width <= (Count - 1) * kLanes<T>)
        return reduce_band<Count - 1>(batch, weights, column, width);
    }
    if constexpr (R == Reduction::kSum) {
      if (!job_.weights.rows.data) return walk<Count, false>(batch, weights, column, width);
    }
    walk<Count, true>(batch, weights, column, width);
  }

  // From a cache, rows arrive in time unless short groups' mispredicted ends hold them up.
  bool needs_prefetch(const PieceBatch& batch) const {
    constexpr int kShortGroup = 16;
    const int64_t table_bytes = job_.entries.rows.indices.bound * job_.gathered[0].pitch;
    return !job_.entries.rows.has_index() || table_bytes > second_level_cache_bytes() ||
           batch.entries < kShortGroup * batch.count;
  }

  template <int Count, bool IsWeighted>
  __attribute__((noinline)) void walk(const PieceBatch& batch, const Acc* weights, int64_t column,
                                      int64_t width) const {
    constexpr int64_t kBytes = Count * kLanes<T> * sizeof(Gathered);
    constexpr int64_t kAhead = smaller(kGatheredBytesAhead / kBytes, kMaxEntriesAhead);
    // Stores could change the job's members, for all that the compiler knows.
    const PieceReducer own_copy = *this;
    const SegmentJob& job = own_copy.job_;
    const int64_t start = column * sizeof(Gathered);
    const DenseRows tables[2] = {
        {job.gathered[0].data + start, job.gathered[0].pitch},
        {Rule::kGathersTwo ? job.gathered[1].data + start : nullptr, job.gathered[1].pitch}};
    const int64_t last_byte = width * sizeof(Gathered) - 1;
    const auto lanes_of = [&](int i) {
      return Lanes{i + 1 < Count ? kLanes<T> : width - i * kLanes<T>};
    };
    const bool prefetches = needs_prefetch(batch);
    const Upcoming lists[] = {batch.next_rows(), batch.next_weight_rows(),
                              batch.next_weights(job.weights.rows)};
    // Beside wider rows, the lists are too little to matter.
    constexpr int kLists = Count > 2 ? 0 : IsWeighted && R == Reduction::kSum ? 3 : 1;
    char* const held = batch.partial < 0 ? nullptr : partial(batch.partial);
    for (const Piece *next = batch.pieces, *last = next + batch.count; next < last; ++next) {
      const Piece piece = *next;
      if (Rule::kStoresAccumulators && !held && piece.start == piece.end) continue;
      Partials<Rule, Count> sums;
      sums.clear();
      for (int64_t entry = piece.start; entry < piece.end; ++entry) {
        for (int g = 0; prefetches && g <= Rule::kGathersTwo; ++g)
          prefetch_row(tables[g], batch.rows[entry + kAhead], kBytes, last_byte);
        for (int i = 0; i < kLists; ++i) lists[i].prefetch(entry);
        const int64_t row = batch.rows[entry];
#pragma GCC unroll 16
        for (int i = 0; i < Count; ++i) {
          const Lanes lanes = lanes_of(i);
          const int64_t at = i * kLanes<T>;
          const V first = read<Gathered>(tables[0], row, at, lanes);
          const V second = Rule::kGathersTwo ? read<Gathered>(tables[1], row, at, lanes) : V{};
          const V own =
              Rule::kOwnsInTerm ? read<T>(job.own[0], piece.group, column + at, lanes) : V{};
          sums.join(i, Rule::term(first, second, own, IsWeighted ? weights[entry] : 1));
        }
      }
#pragma GCC unroll 16
      for (int i = 0; i < Count; ++i) {
        const int64_t at = column + i * kLanes<T>;
        // Counting in the loop would lengthen it.
        const Partial<V> all{sums.at(i).value, Rule::kTalliesColumns
                                                   ? sums.at(i).tally
                                                   : V{} + Acc(piece.end - piece.start)};
        if (__builtin_expect(held != nullptr, false)) {
          lanes_of(i).template write<Acc>(held, at, all.value);
          lanes_of(i).template write<Acc>(held, job.width + at, all.tally);
        } else {
          own_copy.finish(all, piece.group, at, lanes_of(i));
        }
      }
    }
  }

  const SegmentJob job_;
  char* const partials_;
};

void reduce_pieces(const SegmentJob& job, const SegmentShare& share) {
  with_reduction(job, [&](auto reduction, auto value) {
    PieceReducer<reduction, decltype(value)>(job, share.partials).reduce(share);
  });
}

void join_pieces(const SegmentJob& job, int64_t group, char* partials) {
  with_reduction(job, [&](auto reduction, auto value) {
    PieceReducer<reduction, decltype(value)>(job, partials).join(group);
  });
}

}  // namespace
}  // namespace gpuops::cpu
