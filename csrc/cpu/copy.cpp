#include "cpu/cpu.h"
#include "cpu/run_mover.h"
#include "cpu/simd/table.h"
#include "ops/diagnostics.h"

namespace gpuops::cpu {
namespace {

// Strands wider than eight cache lines stream well alone, and so do whole groups of four lines.
constexpr WeaveRule kWeaveRule{8 * kCacheLine, 4 * kCacheLine, /*fewest_runs=*/512};
// A tile of the whole stays in the first-level cache while each strand passes over it...
constexpr int64_t kWeaveTileBytes = 16 << 10;
// ...unless rows are so long that each strand would get less than a few cache lines.
constexpr int64_t kFewestTileRows = 16;
// Finding and starting a piece takes about as long as copying this many bytes.
constexpr int64_t kPieceCost = 256;

void copy_line(char* to, int64_t to_step, const char* from, int64_t from_step, int64_t count,
               int64_t run) {
  with_run_mover(run, [=](auto move) {
    for (int64_t i = 0; i < count; ++i) move(to + i * to_step, from + i * from_step);
  });
}

// A series cut into units of work that threads share out: tiles of a transpose, else runs, else
// parts of a long run.
class Units {
 public:
  Units(const Series& series, CopyDirection direction)
      : series_(series), direction_(direction), across_(transposed_axis(series)) {
    if (across_) {
      tile_side_ = transpose_tile_side(series.run);
      tiles_ = series.axes;
      for (size_t a : {size_t{0}, across_}) {
        tiles_[a].size = ceil_div(tiles_[a].size, tile_side_);
        for (int64_t& stride : tiles_[a].stride) stride *= tile_side_;
      }
      per_piece_ = count_points(tiles_);
    } else {
      parts_ = ceil_div(series.run, kBytesPerThread);
      per_piece_ = count_points(series.axes) * parts_;
    }
    cost_ = ceil_div(count_points(series.axes) * series.run + kPieceCost, per_piece_);
    note_kernel(across_ ? "copy_transposed" : "copy_runs");
  }

  int64_t total_cost() const { return series_.count * per_piece_ * cost_; }

  // Copies the units that start within [begin, end) of total_cost().
  void copy(int64_t begin, int64_t end) const {
    const int64_t last = ceil_div(end, cost_);
    for (int64_t unit = ceil_div(begin, cost_); unit < last;) {
      const int64_t piece = unit / per_piece_, first = unit % per_piece_;
      const int64_t count = std::min(last - unit, per_piece_ - first);
      char* from = series_.whole + piece * series_.whole_step;
      char* to = series_.pieces[piece].data;
      if (direction_ == CopyDirection::kConcat) std::swap(from, to);
      if (across_) {
        copy_tiles(to, from, first, first + count);
      } else if (parts_ > 1) {
        copy_parts(to, from, first, first + count);
      } else {
        copy_runs(to, from, first, first + count);
      }
      unit += count;
    }
  }

 private:
  void copy_runs(char* to, const char* from, int64_t begin, int64_t end) const {
    const Offsets<2> step = innermost_stride(series_.axes);
    for_each_line(series_.axes, begin, end, [&](const Offsets<2>& at, int64_t count) {
      copy_line(to + at[kTo], step[kTo], from + at[kFrom], step[kFrom], count, series_.run);
    });
  }

  void copy_parts(char* to, const char* from, int64_t begin, int64_t end) const {
    for (int64_t unit = begin; unit < end; ++unit) {
      const Offsets<2> at = locate(series_.axes, unit / parts_);
      const int64_t start = unit % parts_ * kBytesPerThread;
      std::memcpy(to + at[kTo] + start, from + at[kFrom] + start,
                  std::min(kBytesPerThread, series_.run - start));
    }
  }

  void copy_tiles(char* to, const char* from, int64_t begin, int64_t end) const {
    const Axis<2>&along = series_.axes[0], &across = series_.axes[across_];
    int64_t tiles_inside = 1;
    for (size_t a = 0; a < across_; ++a) tiles_inside *= tiles_[a].size;
    const SimdTable& table = simd();
    for (int64_t tile = begin; tile < end; ++tile) {
      const Offsets<2> at = locate(tiles_, tile);
      const int64_t row = tile % tiles_[0].size * tile_side_;
      const int64_t column = tile / tiles_inside % tiles_[across_].size * tile_side_;
      table.transpose({to + at[kTo], across.stride[kTo], from + at[kFrom], along.stride[kFrom],
                       std::min(tile_side_, along.size - row),
                       std::min(tile_side_, across.size - column), series_.run});
    }
  }

  const Series& series_;
  CopyDirection direction_;
  size_t across_;
  Axes<2> tiles_;
  int64_t tile_side_ = 0, parts_ = 1, per_piece_, cost_;
};

void copy_series(const std::vector<Series>& all, CopyDirection direction) {
  std::vector<Units> units;
  units.reserve(all.size());
  int64_t total = 0;
  for (const Series& series : all) total += units.emplace_back(series, direction).total_cost();
  parallel_for(total, kBytesPerThread, [&](int64_t begin, int64_t end) {
    for (const Units& series : units) {
      const int64_t cost = series.total_cost();
      if (begin < cost && end > 0) series.copy(std::max<int64_t>(begin, 0), std::min(end, cost));
      begin -= cost;
      end -= cost;
    }
  });
}

// A few dense strands, one word wide, that fill the rows: colour planes, or coordinates.
bool is_planes(const Weave& weave) {
  const auto count = static_cast<int64_t>(weave.strands.size());
  const int64_t word = weave.strands[0].width;
  return count <= kMostPlanes && word <= 8 && is_word_size(word) && weave.pitch == count * word &&
         weave.strands[0].column == 0 &&
         std::all_of(weave.strands.begin(), weave.strands.end(), [&](const Strand& strand) {
           return strand.width == word && strand.pitch == word;
         });
}

void copy_strands(const Weave& weave, CopyDirection direction, int64_t row, int64_t rows) {
  char* const whole = weave.whole + row * weave.pitch;
  for (size_t s = 0; s < weave.strands.size(); ++s) {
    // The hardware cannot foresee the jump from one piece to the next.
    const Strand& next = weave.strands[(s + 1) % weave.strands.size()];
    prefetch(next.data + row * next.pitch, rows * next.width);

    const Strand& strand = weave.strands[s];
    char* const piece = strand.data + row * strand.pitch;
    if (direction == CopyDirection::kSplit) {
      copy_line(piece, strand.pitch, whole + strand.column, weave.pitch, rows, strand.width);
    } else {
      copy_line(whole + strand.column, weave.pitch, piece, strand.pitch, rows, strand.width);
    }
  }
}

void copy_weave(const Weave& weave, CopyDirection direction) {
  const bool planes = is_planes(weave);
  note_kernel(planes ? "copy_planes" : "copy_weave");
  const int64_t tile_rows = std::max(kFewestTileRows, kWeaveTileBytes / weave.pitch);
  parallel_for(weave.rows, kBytesPerThread / weave.pitch, [&](int64_t begin, int64_t end) {
    if (planes) return simd().copy_planes(weave, direction, begin, end);
    for (int64_t row = begin; row < end; row += tile_rows) {
      copy_strands(weave, direction, row, std::min(tile_rows, end - row));
    }
  });
}

}  // namespace

void copy(const CopyJob& job) {
  const CopyPlan plan = plan_copy(job, kWeaveRule);
  if (!plan.series.empty()) copy_series(plan.series, job.direction);
  if (!plan.weave.strands.empty()) copy_weave(plan.weave, job.direction);
}

}  // namespace gpuops::cpu
