#include "cpu/copy/run_mover.h"
#include "cpu/cpu.h"
#include "cpu/simd/table.h"
#include "ops/diagnostics.h"

namespace gpuops::cpu {
namespace {

// Strands wider than eight cache lines stream well alone, and so do whole groups of four lines.
constexpr InterleaveRule kInterleaveRule{8 * kCacheLine, 4 * kCacheLine, /*min_runs=*/512};
// A tile of the whole stays in L1 while each strand passes over it...
constexpr int64_t kInterleaveTileBytes = 16 << 10;
// ...unless rows are so long that each strand would get less than a few cache lines.
constexpr int64_t kStrandTileBytes = 12 * kCacheLine, kMinTileRows = 4, kMaxLongRows = 32;
// Finding and starting a piece takes about as long as copying this many bytes.
constexpr int64_t kPieceCost = 256;
// Small pieces lie anywhere, so their starts are asked for in advance.
constexpr int64_t kPiecesAhead = 2, kMaxPrefetchedBytes = 16 * kCacheLine;

template <class Mover>
void move_line(char* to, int64_t to_step, const char* from, int64_t from_step, int64_t count,
               Mover move) {
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i) move(to + i * to_step, from + i * from_step);
}

void copy_line(char* to, int64_t to_step, const char* from, int64_t from_step, int64_t count,
               int64_t run) {
  with_run_mover(run, [=](auto move) { move_line(to, to_step, from, from_step, count, move); });
}

// Whether lines of single words are filled from one word, or from every second one.
bool is_stepped(const Series& series) {
  if (series.axes.empty() || series.run > 8 || !is_word_size(series.run)) return false;
  const auto [from_step, to_step] = series.axes[0].stride;
  return to_step == series.run && (from_step == 0 || from_step == 2 * series.run) &&
         series.axes[0].size * series.run >= kCacheLine;
}

// Tiles are transposed in squares whose rows are 16 bytes.
size_t tiled_axis(const Series& series) {
  const size_t across = transposed_axis(series);
  return across &&
                 std::min(series.axes[0].size, series.axes[across].size) * series.run >= kWidestWord
             ? across
             : 0;
}

// A series cut into units of work that threads share out: tiles of a transpose, else runs, else
// parts of a long run.
class Units {
 public:
  Units(const Series& series, CopyDirection direction)
      : series_(series), direction_(direction), across_(tiled_axis(series)) {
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
      if (per_piece_ == 1 && piece + kPiecesAhead < series_.count) {
        prefetch(series_.pieces[piece + kPiecesAhead].data,
                 std::min(series_.run, kMaxPrefetchedBytes));
      }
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
    if (is_stepped(series_)) {
      const auto copy_stepped = simd().copy_stepped;
      return for_each_line(series_.axes, begin, end, [&](const Offsets<2>& at, int64_t count) {
        copy_stepped({to + at[kTo], from + at[kFrom], count, series_.run, step[kFrom] ? 2 : 0});
      });
    }
    with_run_mover(series_.run, [&](auto move) {
      for_each_line(series_.axes, begin, end, [&](const Offsets<2>& at, int64_t count) {
        move_line(to + at[kTo], step[kTo], from + at[kFrom], step[kFrom], count, move);
      });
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
bool is_planes(const Interleave& interleave) {
  const auto count = static_cast<int64_t>(interleave.strands.size());
  const int64_t word = interleave.strands[0].width;
  return count <= kMaxPlanes && word <= 8 && is_word_size(word) &&
         interleave.pitch == count * word && interleave.strands[0].column == 0 &&
         std::all_of(
             interleave.strands.begin(), interleave.strands.end(),
             [&](const Strand& strand) { return strand.width == word && strand.pitch == word; });
}

// The hardware foresees neither the jump from one piece to the next, nor many rows read in turns.
void copy_strands(const Interleave& interleave, CopyDirection direction, int64_t row,
                  int64_t rows) {
  constexpr int64_t kBytesAhead = 1024, kStrandsAhead = 4;
  constexpr size_t kFollowedStreams = 8;
  const bool splits = direction == CopyDirection::kSplit;
  for (size_t s = 0; s < interleave.strands.size(); ++s) {
    const Strand strand = interleave.strands[s],
                 next = interleave.strands[(s + kStrandsAhead) % interleave.strands.size()];
    char* const whole = interleave.whole + row * interleave.pitch + strand.column;
    char* const piece = strand.data + row * strand.pitch;
    const char* const coming = next.data + row * next.pitch;
    const int64_t pitch = interleave.pitch;
    if (pitch <= kBytesAhead || strand.width < kCacheLine / 2) {
      if (interleave.strands.size() > kFollowedStreams) prefetch(coming, rows * next.width);
      splits ? copy_line(piece, strand.pitch, whole, pitch, rows, strand.width)
             : copy_line(whole, pitch, piece, strand.pitch, rows, strand.width);
      continue;
    }
    with_run_mover(strand.width, [=](auto move) {
      for (int64_t r = 0; r < rows; ++r) {
        prefetch(coming + r * next.pitch, next.width);
        prefetch(whole + r * pitch + kBytesAhead, strand.width);
        char *in_whole = whole + r * pitch, *in_piece = piece + r * strand.pitch;
        move(splits ? in_piece : in_whole, splits ? in_whole : in_piece);
      }
    });
  }
}

void copy_interleave(const Interleave& interleave, CopyDirection direction) {
  const bool planes = is_planes(interleave);
  note_kernel(planes ? "copy_planes" : "copy_interleave");
  int64_t mean_width = 0;
  for (const Strand& strand : interleave.strands) mean_width += strand.width;
  mean_width /= static_cast<int64_t>(interleave.strands.size());
  const int64_t tile_rows =
      std::max(std::clamp(kStrandTileBytes / mean_width, kMinTileRows, kMaxLongRows),
               kInterleaveTileBytes / interleave.pitch);
  parallel_for(interleave.rows, kBytesPerThread / interleave.pitch,
               [&](int64_t begin, int64_t end) {
                 if (planes) return simd().copy_planes(interleave, direction, begin, end);
                 for (int64_t row = begin; row < end; row += tile_rows) {
                   copy_strands(interleave, direction, row, std::min(tile_rows, end - row));
                 }
               });
}

}  // namespace

void run(const CopyJob& job) {
  const CopyPlan plan = plan_copy(job, kInterleaveRule);
  if (!plan.series.empty()) copy_series(plan.series, job.direction);
  if (!plan.interleave.strands.empty()) copy_interleave(plan.interleave, job.direction);
}

}  // namespace gpuops::cpu
