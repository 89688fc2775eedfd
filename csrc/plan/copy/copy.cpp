#include "plan/copy/copy.h"

#include "base/word.h"

namespace gpuops {
namespace {

// A tile of fewer rows cannot fill one vector of a one-element strand.
constexpr int64_t kMinInterleavedRows = 16;
// Along a shorter axis, neighbouring strided accesses share cache lines anyway.
constexpr int64_t kMinTransposedSide = 8;

bool same_layout(const Piece& a, const Piece& b) {
  return a.length == b.length && a.rank == b.rank &&
         std::equal(a.strides, a.strides + a.rank, b.strides);
}

Series start_series(const CopyJob& job, const Piece& piece, char* whole) {
  const bool splits = job.direction == CopyDirection::kSplit;
  const int missing = job.rank - piece.rank;
  Axes<2> axes;
  for (int d = job.rank - 1; d >= 0; --d) {
    const int64_t size = d == job.axis ? piece.length : job.sizes[d];
    if (size == 1) continue;
    const int64_t in_whole = job.strides[d] * job.element_bytes;
    const int64_t in_piece = piece.strides[d - missing] * job.element_bytes;
    axes.push_back({size, {splits ? in_whole : in_piece, splits ? in_piece : in_whole}});
  }
  axes = in_memory_order(axes, kTo);

  int64_t run = job.element_bytes;
  if (!axes.empty() && axes[0].stride[kFrom] == run && axes[0].stride[kTo] == run) {
    run *= axes[0].size;
    axes.pop_front();
  }
  const int64_t step = piece.length * job.strides[job.axis] * job.element_bytes;
  return {run, axes, whole, step, &piece, 1};
}

std::vector<Series> find_series(const CopyJob& job) {
  std::vector<Series> found;
  found.reserve(std::min<size_t>(job.pieces.size(), 512));
  char* whole = job.whole;
  for (const Piece& piece : job.pieces) {
    if (!found.empty() && same_layout(piece, *found.back().pieces)) {
      ++found.back().count;
    } else {
      found.push_back(start_series(job, piece, whole));
    }
    whole += found.back().whole_step;
  }
  return found;
}

// Moves stretches of neighbouring narrow series into the interleave.
class Interleaver {
 public:
  Interleaver(const CopyJob& job, const InterleaveRule& rule)
      : rule_(rule),
        whole_side_(job.direction == CopyDirection::kSplit ? kFrom : kTo),
        piece_side_(1 - whole_side_) {
    plan_.interleave.whole = job.whole;
  }

  CopyPlan sort_out(std::vector<Series> all) {
    auto kept = all.begin();
    for (auto first = all.begin(); first != all.end();) {
      auto last = first + 1;
      if (is_narrow(*first)) {
        while (last != all.end() && is_narrow(*last) && same_rows(*first, *last)) ++last;
      }
      if (is_narrow(*first) && gains_from_interleaving(first, last)) {
        for (auto series = first; series != last; ++series) add_strands(*series);
      } else {
        kept = kept == first ? last : std::copy(first, last, kept);
      }
      first = last;
    }
    all.erase(kept, all.end());
    plan_.series = std::move(all);
    return std::move(plan_);
  }

 private:
  using Iterator = std::vector<Series>::iterator;

  int64_t whole_pitch(const Series& series) const { return series.axes[0].stride[whole_side_]; }

  bool is_narrow(const Series& series) const {
    return series.axes.size() == 1 && series.run <= rule_.widest_strand &&
           series.whole_step == series.run && series.axes[0].size >= kMinInterleavedRows &&
           series.axes[0].stride[piece_side_] < kInt32Bound;
  }

  bool same_rows(const Series& a, const Series& b) const {
    return a.axes[0].size == b.axes[0].size && whole_pitch(a) == whole_pitch(b);
  }

  bool gains_from_interleaving(Iterator first, Iterator last) const {
    const Interleave& interleave = plan_.interleave;
    const int64_t rows = first->axes[0].size, pitch = whole_pitch(*first);
    if (!interleave.strands.empty() && (rows != interleave.rows || pitch != interleave.pitch))
      return false;
    int64_t pieces = 0, width = 0;
    uint64_t edges = address_of(first->whole) | pitch;
    for (auto series = first; series != last; ++series) {
      pieces += series->count;
      width += series->count * series->run;
      edges |= series->run;
    }
    return pieces > 1 && width <= pitch && edges % rule_.tidy_bytes != 0 &&
           rows * pieces >= rule_.min_runs;
  }

  void add_strands(const Series& series) {
    Interleave& interleave = plan_.interleave;
    interleave.rows = series.axes[0].size;
    interleave.pitch = whole_pitch(series);
    for (int64_t i = 0; i < series.count; ++i) {
      interleave.strands.push_back({series.pieces[i].data, series.axes[0].stride[piece_side_],
                                    series.whole - interleave.whole + i * series.run, series.run});
    }
  }

  const InterleaveRule rule_;
  const int whole_side_, piece_side_;
  CopyPlan plan_;
};

}  // namespace

CopyPlan plan_copy(const CopyJob& job, const InterleaveRule& rule) {
  return Interleaver(job, rule).sort_out(find_series(job));
}

size_t transposed_axis(const Series& series) {
  const Axes<2>& axes = series.axes;
  if (!is_word_size(series.run) || axes.empty() || axes[0].stride[kTo] != series.run ||
      axes[0].size < kMinTransposedSide || axes[0].stride[kFrom] == 0) {
    return 0;
  }
  for (size_t a = 1; a < axes.size(); ++a) {
    if (axes[a].stride[kFrom] == series.run && axes[a].size >= kMinTransposedSide) return a;
  }
  return 0;
}

}  // namespace gpuops
