// The reductions of a SegmentJob.
//
// Consecutive pieces are collected into a batch, whose rows and weights are looked up at once. The
// loop over entries then only loads and adds. A band of columns stays in registers for a whole
// piece.
#pragma once

#include "cpu/reduce/entry_reader.h"
#include "cpu/simd/math.h"
#include "plan/reduce/reducer.h"

namespace gpuops::cpu {
namespace {

// Enough bytes in flight to hide memory's latency, in no more rows than the load queue takes.
constexpr int64_t kGatheredBytesAhead = 4096, kMostEntriesAhead = 24;

struct Piece {
  int32_t group, end;  // in the batch's entries
  char* partial;       // null for a whole group
};

struct PieceBatch {
  static constexpr int kMostPieces = 256;
  int64_t first_entry;
  int count = 0;
  Piece pieces[kMostPieces];
  int32_t rows[kPieceEntries + kMostEntriesAhead];  // -1 for none
  int32_t slots[kPieceEntries];

  int32_t entries() const { return pieces[count - 1].end; }

  void find_rows_and_slots(const Entries& all) {
    const int64_t known = smaller(entries() + kMostEntriesAhead, all.in_groups() - first_entry);
    find_rows(rows, all.rows, first_entry, known);
    std::fill(rows + known, rows + entries() + kMostEntriesAhead, 0);
    if (!all.slots.has_index() || find_rows(slots, all.slots, first_entry, entries())) return;
    for (int32_t e = 0, end = entries(); e < end; ++e) {
      if (slots[e] < 0) rows[e] = -1, slots[e] = 0;
    }
  }

  template <class Weight, class Acc>
  void find_weights(Acc* weights, const SegmentJob& job, int64_t head, Acc sign) const {
    const DenseRows stored = job.weights.rows;
    const int32_t end = entries();
    if (!job.entries.slots.has_index() && stored.pitch == sizeof(Weight)) {
      const Weight* const first = stored.at<Weight>(first_entry, head);
      for (int32_t e = 0; e < end; ++e) weights[e] = sign * widen(first[e]);
    } else if (!job.entries.slots.has_index()) {
      for (int32_t e = 0; e < end; ++e)
        weights[e] = sign * widen(*stored.at<Weight>(first_entry + e, head));
    } else if (job.entries.slots.indices.bound > 0) {
#pragma GCC unroll 4
      for (int32_t e = 0; e < end; ++e)
        weights[e] = sign * widen(*stored.at<Weight>(slots[e], head));
    }
  }
};

template <Reduction R, class T>
class PieceReducer {
  using Acc = AccOf<T>;
  using V = Vector<Acc>;
  using Rule = Reducer<R, T, VectorMath<Acc>, V>;
  using Gathered = typename Rule::Gathered;
  static constexpr int kWidestBand = R == Reduction::kSum ? 8 : R == Reduction::kExtreme ? 4 : 2;

 public:
  GPUOPS_INLINE PieceReducer(const SegmentJob& job, char* partials)
      : job_(job), partials_(partials) {}

  void reduce(const SegmentShare& share) const {
    const Groups groups = job_.entries.groups;
    PieceBatch batch;
    for (int64_t g = share.first_group, start = groups.start(g), end;
         g < groups.count && start + g < share.end; ++g, start = end) {
      end = groups.end(g);
      const auto add = [&](int64_t first, int64_t last, char* partial) {
        if (batch.count == batch.kMostPieces ||
            (batch.count > 0 && last - batch.first_entry > kPieceEntries)) {
          reduce_batch(batch);
        }
        if (batch.count == 0) batch.first_entry = first;
        batch.pieces[batch.count++] = {static_cast<int32_t>(g),
                                       static_cast<int32_t>(last - batch.first_entry), partial};
      };
      if (end - start <= kPieceEntries) {
        if (start + g >= share.begin && !(Rule::kIsWide && start == end)) add(start, end, nullptr);
        continue;
      }
      const int64_t done = round_up(larger(share.begin - g - start, 0), kPieceEntries);
      for (int64_t first = start + done; first < smaller(end, share.end - g);
           first += kPieceEntries)
        add(first, smaller(first + kPieceEntries, end), partial(start, first));
    }
    if (batch.count > 0) reduce_batch(batch);
  }

  void join(int64_t group) const {
    const int64_t start = job_.entries.groups.start(group), end = job_.entries.groups.end(group);
    for (int64_t column = 0; column < job_.width; column += kLanes<T>) {
      const Lanes lanes{job_.width - column};
      Partial<V> all = Rule::none();
      for (int64_t first = start; first < end; first += kPieceEntries) {
        const char* const held = partial(start, first);
        all = Rule::join(
            all, {lanes.read<Acc>(held, column), lanes.read<Acc>(held, job_.width + column)});
      }
      finish(all, group, column, lanes);
    }
  }

 private:
  GPUOPS_INLINE char* partial(int64_t group_start, int64_t piece_start) const {
    return partials_ + partial_number(group_start, piece_start) * 2 * job_.width * sizeof(Acc);
  }

  GPUOPS_INLINE void finish(Partial<V> all, int64_t group, int64_t column, Lanes lanes) const {
    using Result = typename Rule::Result;
    const V own = Rule::kOwnsInFinish ? read<T>(job_.own[0], group, column, lanes) : V{};
    all = Rule::finish(all, own, job_.sign, job_.divides);
    const int64_t at = group * (Rule::kTalliesColumns ? 2 : 1) * job_.width + column;
    lanes.write<Result>(job_.result, at, all.value);
    if (Rule::kTalliesColumns) lanes.write<Result>(job_.result, at + job_.width, all.tally);
  }

  // Leaves the batch empty.
  __attribute__((noinline)) void reduce_batch(PieceBatch& batch) const {
    batch.find_rows_and_slots(job_.entries);
    const auto& [stored, are_float32, head_width] = job_.weights;
    const Acc sign = Rule::kIsSigned ? job_.sign : 1;
    const int64_t bands = ceil_div(head_width, kWidestBand * kLanes<T>);
    const int64_t band_width = round_up(ceil_div(head_width, bands), kLanes<T>);
    Acc weights[kPieceEntries];
    for (int64_t head = 0, end = head_width; end <= job_.width; ++head, end += head_width) {
      if (!stored.data) {
        std::fill_n(weights, batch.entries(), sign);
      } else if (are_float32) {
        batch.find_weights<float>(weights, job_, head, sign);
      } else {
        batch.find_weights<T>(weights, job_, head, sign);
      }
      for (int64_t column = end - head_width; column < end; column += band_width)
        reduce_band<kWidestBand>(batch, weights, column, smaller(band_width, end - column));
    }
    batch.count = 0;
  }

  // The band has up to Count vectors, of which the last may be short.
  template <int Count>
  void reduce_band(const PieceBatch& batch, const Acc* weights, int64_t column,
                   int64_t width) const {
    if constexpr (Count > 1) {
      if (width <= (Count - 1) * kLanes<T>)
        return reduce_band<Count - 1>(batch, weights, column, width);
    }
    constexpr int64_t kBytes = Count * kLanes<T> * sizeof(Gathered);
    constexpr int64_t kAhead = smaller(kGatheredBytesAhead / kBytes, kMostEntriesAhead);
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
    int32_t entry = 0;
    for (const Piece* piece = batch.pieces; piece < batch.pieces + batch.count; ++piece) {
      Partials<Rule, Count> sums;
      sums.clear();
      for (; entry < piece->end; ++entry) {
        for (int g = 0; g <= Rule::kGathersTwo; ++g)
          prefetch_row(tables[g], batch.rows[entry + kAhead], kBytes, last_byte);
        const int64_t row = batch.rows[entry];
        if (__builtin_expect(row < 0, false)) continue;
#pragma GCC unroll 8
        for (int i = 0; i < Count; ++i) {
          const Lanes lanes = lanes_of(i);
          const int64_t at = i * kLanes<T>;
          const V first = read<Gathered>(tables[0], row, at, lanes);
          const V second = Rule::kGathersTwo ? read<Gathered>(tables[1], row, at, lanes) : V{};
          const V own =
              Rule::kOwnsInTerm ? read<T>(job.own[0], piece->group, column + at, lanes) : V{};
          sums.join(i, Rule::term(first, second, own, weights[entry]));
        }
      }
#pragma GCC unroll 8
      for (int i = 0; i < Count; ++i) {
        const int64_t at = column + i * kLanes<T>;
        if (__builtin_expect(piece->partial != nullptr, false)) {
          lanes_of(i).template write<Acc>(piece->partial, at, sums.at(i).value);
          lanes_of(i).template write<Acc>(piece->partial, job.width + at, sums.at(i).tally);
        } else {
          own_copy.finish(sums.at(i), piece->group, at, lanes_of(i));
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
