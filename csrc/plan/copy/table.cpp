#include "plan/copy/table.h"

#include <cstring>

namespace gpuops {
namespace {

using Launch = std::function<void(const CopyLaunch&)>;

// Pieces of whole 128-byte lines reach memory speed alone, and wider ones than 512 bytes nearly do.
// The interleave takes a microsecond longer to start, in which the plain kernel copies 32K runs.
constexpr InterleaveRule kInterleaveRule{512, 128, 32 << 10};
// The widest group that leaves a tile 32 rows, padding included.
constexpr int64_t kMaxGroupWidth = kInterleaveTileBytes / 32 - 2 * kWidestWord;
// A transpose whose tiles would be emptier than one part in this many is copied as plain runs.
constexpr int64_t kEmptiestTile = 8;
// So is a small one with short rows, whose few tiles would leave most of the chip idle.
constexpr int64_t kShortSide = 32, kMinShortTransposed = 512 << 10;

// Returns where the value starts.
template <class T>
uint16_t append(TableBytes& bytes, const T& value) {
  while (bytes.size() % alignof(T) != 0) bytes.push_back(0);
  const size_t at = bytes.size();
  bytes.append(reinterpret_cast<const char*>(&value), reinterpret_cast<const char*>(&value + 1));
  return static_cast<uint16_t>(at);
}

void flush(CopyLaunch& table, const Launch& launch) {
  if (table.count > 0) launch(table);
  table.blocks = table.count = 0;
  table.entries.clear();
  table.tail.clear();
}

// Fills tables of SeriesEntry for one kernel.
class SeriesTable {
 public:
  SeriesTable(CopyKernel kernel, CopyDirection direction, const Chip& chip, const Launch& launch)
      : table_{kernel, direction}, capacity_(chip.table_bytes), launch_(launch) {}

  // Adds the pieces [first, last) of the series, moved by `origin`, as `entry` says.
  void add(SeriesEntry entry, const Axes<2>& axes, const Series& series, const Offsets<2>& origin,
           int64_t first, int64_t last) {
    const int whole_side = table_.direction == CopyDirection::kSplit ? kFrom : kTo;
    const int64_t blocks = entry.blocks_per_piece.divisor;
    const int64_t fixed = sizeof(entry) + round_up(axes.size() * sizeof(Axis32<2>), sizeof(char*));
    entry.rank = static_cast<uint8_t>(axes.size());
    entry.whole_step = series.whole_step;
    while (first < last) {
      const int64_t room = (capacity_ - table_.bytes() - fixed) / int64_t{sizeof(char*)};
      const int64_t count =
          std::min({last - first, room, (kInt32Bound - 1 - table_.blocks) / blocks});
      if (count <= 0) {
        finish();
        continue;
      }
      entry.whole = series.whole + first * series.whole_step + origin[whole_side];
      entry.first_block = table_.blocks;
      entry.axes_at = static_cast<uint16_t>(table_.tail.size());
      for (const Axis<2>& axis : axes) append(table_.tail, Axis32<2>::of(axis));
      entry.pieces_at = static_cast<uint16_t>(round_up(table_.tail.size(), sizeof(char*)));
      for (int64_t i = first; i < first + count; ++i) {
        append(table_.tail, series.pieces[i].data + origin[1 - whole_side]);
      }
      append(table_.entries, entry);
      ++table_.count;
      table_.blocks += static_cast<uint32_t>(count * blocks);
      first += count;
    }
  }

  void finish() { flush(table_, launch_); }

 private:
  CopyLaunch table_;
  const int64_t capacity_;
  const Launch& launch_;
};

// Calls visit(first, last, alignment) for each stretch of pieces whose addresses align alike.
// Alignment beyond what `shared_bits` allows makes no difference.
template <class Visit>
void for_each_alignment(const Series& series, uint64_t shared_bits, Visit&& visit) {
  const auto alignment = [&](int64_t i) {
    return widest_word(address_of(series.pieces[i].data) | shared_bits);
  };
  for (int64_t first = 0, last = 0; first < series.count; first = last) {
    const int shared = alignment(first);
    while (last < series.count && alignment(last) == shared) ++last;
    visit(first, last, shared);
  }
}

uint64_t whole_bits(const Series& series) {
  return address_of(series.whole) | (series.count > 1 ? series.whole_step : 0);
}

void add_runs(SeriesTable& table, const Series& series) {
  const uint64_t shared_bits = whole_bits(series) | series.run | stride_bits(series.axes, kFrom) |
                               stride_bits(series.axes, kTo);
  for_each_32_bit_run<2>(
      series.run, series.axes, {1, 1}, [&](int64_t run, auto& part, auto& origin) {
        for_each_alignment(series, shared_bits, [&](int64_t first, int64_t last, int alignment) {
          SeriesEntry entry{};
          entry.cut = RunCut::of(run, alignment);
          const Axes<2> axes = entry.cut.with_run_axis(part, run);
          entry.run = static_cast<uint32_t>(run);
          entry.shares = static_cast<uint32_t>(count_points(axes));
          entry.blocks_per_piece =
              FastDivider::of(ceil_div(entry.shares, kCopyThreads * entry.cut.shares_per_thread()));
          table.add(entry, axes, series, origin, first, last);
        });
      });
}

// Whether vectors along axis `contiguous` are whole and aligned in `operand`, addresses aside.
bool suits_vectors(const Axes<2>& axes, size_t contiguous, int operand, int64_t origin) {
  uint64_t bits = origin | axes[contiguous].size * axes[contiguous].stride[operand];
  for (size_t a = 0; a < axes.size(); ++a) bits |= a == contiguous ? 0 : axes[a].stride[operand];
  return widest_word(bits) == kWidestWord;
}

// Returns false if the series is no transpose that is worth tiling.
bool add_transposed(SeriesTable& table, const Series& series, CopyDirection direction) {
  const size_t across = transposed_axis(series);
  if (across == 0) return false;
  uint64_t bits =
      whole_bits(series) | stride_bits(series.axes, kFrom) | stride_bits(series.axes, kTo);
  for (int64_t i = 0; i < series.count; ++i) bits |= address_of(series.pieces[i].data);
  const int64_t area = kTransposeTileBytes / series.run;
  if (bits % series.run != 0 ||
      series.axes[0].size * series.axes[across].size * kEmptiestTile < area) {
    return false;
  }

  if (series.axes[0].size < kShortSide &&
      series.count * count_points(series.axes) < kMinShortTransposed)
    return false;

  Axes<2> axes = series.axes;
  std::swap(axes[1], axes[across]);
  // A square tile, unless one side is short and leaves the other more room.
  const int area_bits = ceil_log2(area);
  const int along_bits = std::min(ceil_log2(axes[0].size),
                                  std::max(area_bits / 2, area_bits - ceil_log2(axes[1].size)));
  const bool splits = direction == CopyDirection::kSplit;
  const bool whole_is_aligned = widest_word(whole_bits(series)) == kWidestWord;
  for_each_32_bit_part(axes, [&](const Axes<2>& part, const Offsets<2>& origin) {
    for_each_alignment(series, 0, [&](int64_t first, int64_t last, int alignment) {
      SeriesEntry entry{};
      entry.cut.word = static_cast<uint8_t>(series.run);
      entry.along_bits = static_cast<uint8_t>(along_bits);
      entry.across_bits = static_cast<uint8_t>(area_bits - along_bits);
      entry.loads_vectors = (splits ? whole_is_aligned : alignment == kWidestWord) &&
                            suits_vectors(part, 1, kFrom, origin[kFrom]) &&
                            series.run << entry.across_bits >= kWidestWord;
      entry.stores_vectors = (splits ? alignment == kWidestWord : whole_is_aligned) &&
                             suits_vectors(part, 0, kTo, origin[kTo]) &&
                             series.run << entry.along_bits >= kWidestWord;
      entry.blocks_per_piece = FastDivider::of(count_points(part) / part[0].size / part[1].size *
                                               ceil_div(part[0].size, 1 << entry.along_bits) *
                                               ceil_div(part[1].size, 1 << entry.across_bits));
      table.add(entry, part, series, origin, first, last);
    });
  });
  return true;
}

// Where each group of neighbouring strands starts, and where the last one ends.
std::vector<size_t> group_strands(const std::vector<Strand>& strands) {
  std::vector<size_t> starts{0};
  for (size_t s = 1; s < strands.size(); ++s) {
    const Strand &strand = strands[s], &before = strands[s - 1];
    if (strand.column != before.column + before.width || s - starts.back() == kMaxGroupStrands ||
        strand.column + strand.width - strands[starts.back()].column > kMaxGroupWidth) {
      starts.push_back(s);
    }
  }
  starts.push_back(strands.size());
  return starts;
}

void launch_interleave(const Interleave& interleave, CopyDirection direction, const Chip& chip,
                       const Launch& launch) {
  uint64_t bits = address_of(interleave.whole) | interleave.pitch;
  for (const Strand& s : interleave.strands)
    bits |= address_of(s.data) | s.pitch | s.column | s.width;
  CopyLaunch table{CopyKernel::kInterleave, direction, widest_word(bits)};

  int64_t widest_pitch = 0;
  const auto finish = [&] {
    // Tiles start on multiples of 16 rows, where dense strands are aligned. Short interleaves get
    // low tiles, so that every SM has work.
    const int64_t fitting = (kInterleaveTileBytes - kWidestWord) / widest_pitch / 16 * 16;
    const int64_t spread = ceil_div(interleave.rows * table.count, 4 * chip.sm_count);
    const int64_t tile_rows = std::min(fitting, round_up(spread, 16));
    table.interleave = {interleave.whole,
                        interleave.rows,
                        interleave.pitch,
                        static_cast<uint32_t>(tile_rows),
                        FastDivider::of(table.count),
                        FastDivider::of(tile_rows / strand_vector_words(table.word))};
    table.blocks = static_cast<uint32_t>(ceil_div(interleave.rows, tile_rows) * table.count);
    flush(table, launch);
    widest_pitch = 0;
  };

  const std::vector<size_t> starts = group_strands(interleave.strands);
  for (size_t g = 0; g + 1 < starts.size(); ++g) {
    const Strand *first = &interleave.strands[starts[g]],
                 *last = &interleave.strands[starts[g + 1] - 1];
    const int64_t count = last - first + 1, width = last->column + last->width - first->column;
    if (table.bytes() + sizeof(StrandGroup) + count * sizeof(StrandEntry) >
        size_t(chip.table_bytes)) {
      finish();
    }
    const int64_t tile_pitch = matching_pitch(width, interleave.pitch);
    widest_pitch = std::max(widest_pitch, tile_pitch);
    const StrandGroup group{first->column, static_cast<uint16_t>(table.tail.size()),
                            static_cast<uint16_t>(count), static_cast<uint16_t>(width),
                            static_cast<uint16_t>(tile_pitch)};
    append(table.entries, group);
    ++table.count;
    for (const Strand* strand = first; strand <= last; ++strand) {
      const StrandEntry entry{strand->data, static_cast<uint32_t>(strand->pitch),
                              static_cast<uint16_t>((strand->column - first->column) / table.word),
                              static_cast<uint16_t>(strand->width / table.word)};
      append(table.tail, entry);
    }
  }
  finish();
}

}  // namespace

void for_each_copy_launch(const CopyJob& job, const Chip& chip, const Launch& launch) {
  const CopyPlan plan = plan_copy(job, kInterleaveRule);
  SeriesTable runs(CopyKernel::kRuns, job.direction, chip, launch);
  SeriesTable transposes(CopyKernel::kTransposed, job.direction, chip, launch);
  for (const Series& series : plan.series) {
    if (!add_transposed(transposes, series, job.direction)) add_runs(runs, series);
  }
  runs.finish();
  transposes.finish();
  if (!plan.interleave.strands.empty())
    launch_interleave(plan.interleave, job.direction, chip, launch);
}

}  // namespace gpuops
