// segment_softmax and its gradient. A tile stays in registers until its groups' totals are known,
// so it is read once. Only the groups that span tiles are read again, after their join.
#include "kernels/reduce/join.cuh"

namespace gpuops::kernels {
namespace {

constexpr int kHeld = kStagedPerThread;

// How groups divide a sub-warp's entries into runs. The first run that ends may have begun in an
// earlier sub-warp, and the open one goes on in a later sub-warp. Those between are whole groups.
struct Runs {
  uint32_t ends;  // a bit for each entry that is its group's last

  GPUOPS_DEVICE bool is_open(int i) const { return ends >> i == 0; }
  GPUOPS_DEVICE bool is_inner(int i) const { return !is_open(i) && (ends & ((1 << i) - 1)) != 0; }

  // Replaces each value by the join of its whole run.
  template <class Acc, class Join>
  GPUOPS_DEVICE void spread(Acc (&values)[kHeld], Join join) const {
#pragma unroll
    for (int i = 1; i < kHeld; ++i)
      values[i] = ends >> (i - 1) & 1 ? values[i] : join(values[i - 1], values[i]);
#pragma unroll
    for (int i = kHeld - 2; i >= 0; --i) values[i] = ends >> i & 1 ? values[i] : values[i + 1];
  }
};

// One column of a sub-warp's entries. start() finishes the inner runs, and leaves the partials of
// the other two. Once their groups' totals are known, correction() of each is what result() needs.

template <class T>
struct SoftmaxColumn {
  using Acc = AccOf<T>;
  using Math = DeviceMath<Acc>;
  using Rule = RuleOf<Reduction::kSoftmax, T>;
  static constexpr EntryValue kValue = EntryValue::kSoftmax;
  Acc powers[kHeld];
  Partial<Acc> first, last;

  GPUOPS_DEVICE void set(int i, bool counts, Acc x, Acc) { powers[i] = counts ? x : Rule::kLowest; }

  GPUOPS_DEVICE void start(Runs runs) {
    Acc largest[kHeld], sums[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) largest[i] = powers[i];
    runs.spread(largest, [](Acc a, Acc b) { return maximum(a, b); });
#pragma unroll
    for (int i = 0; i < kHeld; ++i)
      sums[i] = powers[i] =
          exponential<Math>(powers[i] - (largest[i] == Rule::kLowest ? 0 : largest[i]));
    runs.spread(sums, [](Acc a, Acc b) { return a + b; });
#pragma unroll
    for (int i = 0; i < kHeld; ++i)
      powers[i] *= runs.is_inner(i) && sums[i] != 0 ? Math::reciprocal(sums[i]) : 1;
    first = {largest[0], sums[0]}, last = {largest[kHeld - 1], sums[kHeld - 1]};
  }

  static constexpr Acc kNoCorrection = 1;

  static GPUOPS_DEVICE Acc correction(Partial<Acc> run, Partial<Acc> total) {
    if (total.value == Rule::kLowest) return 0;
    return exponential<Math>(run.value - total.value) * Math::reciprocal(total.tally);
  }

  GPUOPS_DEVICE Acc result(int i, Acc correction) const { return powers[i] * correction; }
};

template <class T>
struct GradientColumn {
  using Acc = AccOf<T>;
  using Rule = RuleOf<Reduction::kProducts, T>;
  static constexpr EntryValue kValue = EntryValue::kSoftmaxGradient;
  Acc shares[kHeld], gradients[kHeld];
  Partial<Acc> first, last;

  GPUOPS_DEVICE void set(int i, bool counts, Acc share, Acc gradient) {
    shares[i] = counts ? share : 0, gradients[i] = counts ? gradient : 0;
  }

  GPUOPS_DEVICE void start(Runs runs) {
    Acc sums[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) sums[i] = shares[i] * gradients[i];
    runs.spread(sums, [](Acc a, Acc b) { return a + b; });
#pragma unroll
    for (int i = 0; i < kHeld; ++i) gradients[i] -= runs.is_inner(i) ? sums[i] : 0;
    first = {sums[0], 0}, last = {sums[kHeld - 1], 0};
  }

  static constexpr Acc kNoCorrection = 0;

  static GPUOPS_DEVICE Acc correction(Partial<Acc>, Partial<Acc> total) { return total.value; }

  GPUOPS_DEVICE Acc result(int i, Acc correction) const {
    return shares[i] * (gradients[i] - correction);
  }
};

// Where groups end in a tile.
class TileEnds {
 public:
  static constexpr uint32_t kNoSubwarp = ~0u;

  // Every thread of the block must call it. It checks the tile's offsets.
  GPUOPS_DEVICE void mark(const EntryTile& tile, const Groups& groups) {
    if (threadIdx.x < kMaxTileSteps / 32) entries_[threadIdx.x] = 0;
    if (threadIdx.x < kSubwarpWords) subwarps_[threadIdx.x] = 0;
    __syncthreads();
#pragma unroll 2
    for (uint32_t g = tile.first_group + threadIdx.x; g < tile.end_group; g += kSegmentThreads) {
      int64_t bounds[2];
      load_indices(
          bounds, groups.ends, [=](int i) { return g + i > 0; },
          [&](int i) { return (int64_t{g} + i - 1) * groups.stride; });
      const uint32_t last = static_cast<uint32_t>(bounds[1]) - 1 - tile.first_entry;
      if (!groups.allows(g, bounds[0], bounds[1])) {
        report_bad_offset(groups, g);
      } else if (bounds[0] < bounds[1] && last < tile.length) {
        atomicOr(&entries_[last / 32], 1u << last % 32);
        atomicOr(&subwarps_[last / kHeld / 32], 1u << last / kHeld % 32);
      }
    }
    __syncthreads();
  }

  GPUOPS_DEVICE Runs runs_of(uint32_t subwarp) const {
    return {entries_[subwarp * kHeld / 32] >> subwarp * kHeld % 32 & ((1 << kHeld) - 1)};
  }

  // The first later sub-warp in which a group ends.
  GPUOPS_DEVICE uint32_t subwarp_after(uint32_t subwarp) const {
    uint32_t word = subwarp / 32, bits = subwarps_[word] & ~1u << subwarp % 32;
    while (bits == 0 && ++word < kSubwarpWords) bits = subwarps_[word];
    return bits ? 32 * word + count_ones(~bits & (bits - 1)) : kNoSubwarp;
  }

 private:
  static constexpr uint32_t kSubwarpWords = kSegmentThreads / 32;
  uint32_t entries_[kMaxTileSteps / 32], subwarps_[kSubwarpWords];
};

template <int Count, class Has, class Entry>
GPUOPS_DEVICE void find_rows(int32_t (&rows)[Count], const RowPicker& picker, Has has,
                             Entry entry) {
  int64_t index[Count] = {};
  load_picks(index, picker, has, entry);
  find_picks(rows, index, picker, has, entry);
}

// As many as the registers hold.
template <class Column, int Count>
constexpr int kBlocksPerSm = Count == 1 && sizeof(typename Column::Acc) == 4 ? 4
                             : Count > 1 && Column::Rule::kGathersTwo        ? 2
                                                                             : 3;

template <class Column, int Count>
__global__ void __launch_bounds__(kSegmentThreads, kBlocksPerSm<Column, Count>)
    softmax_kernel(const __grid_constant__ ReduceLaunch launch, char* result) {
  using Rule = typename Column::Rule;
  using T = typename Rule::Stored;
  using Acc = typename Rule::Acc;
  __shared__ TileEnds ends;
  __shared__ Carry<Rule, Count> carries[kSegmentThreads];
  __shared__ Partials<Rule, Count> totals[kSegmentThreads];  // of each sub-warp's first group
  const SegmentJob& job = launch.job;
  const SegmentPlan& plan = launch.plan;
  const Groups& groups = job.entries.groups;
  const EntryTile tile(launch);
  const uint32_t lanes = plan.lanes.divisor, start = tile.subwarp * kHeld;
  const int64_t column = int64_t{tile.slice * lanes + tile.lane} * Count;
  const bool works = tile.subwarp < plan.subwarps && column < job.width;

  int32_t rows[kHeld];
  find_rows(
      rows, job.entries.rows, [&](int i) { return works && start + i < tile.length; },
      [&](int i) { return tile.first_entry + start + i; });
  Held<T, Count> gathered[2][kHeld];
#pragma unroll
  for (int table = 0; table < 1 + Rule::kGathersTwo; ++table) {
    const DenseRows from = from_column<T>(job.gathered[table], column);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) gathered[table][i].load(from, rows[i], rows[i] >= 0);
  }
  const bool is_continued = tile.number > 0 && tile.first_group < groups.count &&
                            groups.start(tile.first_group) < tile.first_entry;
  ends.mark(tile, groups);
  const Runs runs = ends.runs_of(tile.subwarp);
  const uint32_t closer = ends.subwarp_after(tile.subwarp);
  // Rows past the last group count for nothing, and so get zeros.
  const bool is_spare = closer == ends.kNoSubwarp && tile.end_group >= groups.count;

  Column columns[Count];
  Partials<Rule, Count> first, open;
#pragma unroll
  for (int c = 0; c < Count; ++c) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const bool counts = rows[i] >= 0 && !(is_spare && runs.is_open(i));
      columns[c].set(i, counts, gathered[0][i].at(c), gathered[1][i].at(c));
    }
    columns[c].start(runs);
    first.set(c, columns[c].first);
    open.set(c, runs.is_open(kHeld - 1) ? columns[c].last : Rule::none());
  }
  scan_subwarps(carries, {open, runs.ends != 0}, lanes);
  if (tile.subwarp > 0) prepend(first, carries[threadIdx.x - lanes].open);
  totals[threadIdx.x] = first;
  __syncthreads();
  if (!works) return;

  const bool first_spans =
      is_continued && !(tile.subwarp > 0 && carries[threadIdx.x - lanes].has_end);
  const bool open_spans = closer == ends.kNoSubwarp ? !is_spare : first_spans && runs.ends == 0;
  if (tile.subwarp + 1 == plan.subwarps && tile.number + 1 < plan.tiles.divisor)
    keep_partials(launch, carries[threadIdx.x].open, tile.number, kOpenGroup, column);
  if (first_spans && runs.ends != 0) keep_partials(launch, first, tile.number, kFirstGroup, column);

  Acc of_first[Count], of_open[Count];
#pragma unroll
  for (int c = 0; c < Count; ++c) {
    of_first[c] = Column::correction(columns[c].first, first.at(c));
    of_open[c] =
        closer == ends.kNoSubwarp
            ? 0
            : Column::correction(columns[c].last, totals[closer * lanes + tile.lane].at(c));
  }
  const DenseRows to =
      from_column<T>({result, static_cast<uint32_t>(job.width * sizeof(T))}, column);
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const bool is_open = runs.is_open(i), is_inner = runs.is_inner(i);
    Pack<T, Count> values;
#pragma unroll
    for (int c = 0; c < Count; ++c) {
      const Acc correction = is_inner ? Column::kNoCorrection : is_open ? of_open[c] : of_first[c];
      values.at[c] = narrow<T>(columns[c].result(i, correction));
    }
    if (rows[i] >= 0 && !(is_open ? open_spans : first_spans && !is_inner))
      *reinterpret_cast<Pack<T, Count>*>(const_cast<T*>(to.at<T>(rows[i]))) = values;
  }
}

constexpr int kSpanningThreads = 128;

// The entries that softmax_kernel left: those of the two groups that a tile may share with others.
template <EntryValue E, class T, int Count>
__global__ void __launch_bounds__(kSpanningThreads, 8)
    spanning_kernel(const __grid_constant__ SegmentLaunch<EntryJob> launch) {
  using Term = EntryTerm<E, T, DeviceMath<AccOf<T>>, AccOf<T>>;
  constexpr int kBatch = 4;
  const EntryJob& job = launch.job;
  const SegmentPlan& plan = launch.plan;
  const Groups& groups = job.entries.groups;
  const uint32_t slice = plan.tiles.divide(blockIdx.x),
                 tile = blockIdx.x - slice * plan.tiles.divisor;
  const uint32_t lanes = plan.lanes.divisor, subwarps = plan.lanes.divide(kSpanningThreads);
  const uint32_t subwarp = plan.lanes.divide(threadIdx.x);
  const int64_t column = int64_t{(slice - subwarp) * lanes + threadIdx.x} * Count;
  pdl_wait();
  const TileStart from = launch.start_of(tile), to = launch.start_of(tile + 1);
  if (subwarp >= subwarps || column >= job.width || to.entry <= from.entry) return;
  const auto within = [&](int64_t entry) {
    return static_cast<uint32_t>(smaller(larger(entry, from.entry), to.entry));
  };
  const bool has_head = from.group < to.group && groups.start(from.group) < from.entry;
  const uint32_t head = has_head ? within(groups.end(from.group)) - from.entry : 0;
  const uint32_t tail = to.group < groups.count ? to.entry - within(groups.start(to.group)) : 0;
  Held<AccOf<T>, Count> of_head[2], of_tail[2];
#pragma unroll
  for (int plane = 0; plane < 1 + Term::kOwnsTwo; ++plane) {
    of_head[plane].load(job.own[plane], from.group, head > 0, column);
    of_tail[plane].load(job.own[plane], to.group, tail > 0, column);
  }

#pragma unroll 1
  for (uint32_t first = subwarp; first < head + tail; first += kBatch * subwarps) {
    const auto place = [&](int b) { return first + b * subwarps; };
    int32_t rows[kBatch];
    find_rows(
        rows, job.entries.rows, [&](int b) { return place(b) < head + tail; },
        [&](int b) { return place(b) + (place(b) < head ? from.entry : to.entry - tail - head); });
    Held<T, Count> gathered[2][kBatch];
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      gathered[0][b].load(job.gathered[0], rows[b], rows[b] >= 0, column);
      gathered[1][b].load(job.gathered[1], rows[b], rows[b] >= 0 && Term::kGathersTwo, column);
    }
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      if (rows[b] < 0) continue;
      Pack<T, Count> values;
#pragma unroll
      for (int c = 0; c < Count; ++c) {
        const auto own = [&](int plane) {
          return place(b) < head ? of_head[plane].at(c) : of_tail[plane].at(c);
        };
        values.at[c] =
            narrow<T>(Term::of(gathered[0][b].at(c), gathered[1][b].at(c), own(0), own(1), 1));
      }
      *reinterpret_cast<Pack<T, Count>*>(reinterpret_cast<T*>(job.result) + rows[b] * job.width +
                                         column) = values;
    }
  }
}

template <class Column>
void launch_softmax(const SoftmaxJob& job, const SegmentPlan& plan, char* workspace,
                    Stream stream) {
  using T = typename Column::Rule::Stored;
  const ReduceLaunch launch{job.summary, plan, workspace};
  with_vector<T, false>(plan.vector, [&](auto count) {
    constexpr int kCount = decltype(count)::value;
    launch_pdl(softmax_kernel<Column, kCount>, plan.blocks(), kSegmentThreads, stream, launch,
               job.shares.result);
    if (plan.tiles.divisor == 1) return;
    launch_join<typename Column::Rule>(launch, stream);
    launch_pdl(spanning_kernel<Column::kValue, T, kCount>, plan.blocks(), kSpanningThreads, stream,
               SegmentLaunch<EntryJob>{job.shares, plan, workspace});
  });
}

}  // namespace

void normalise_segments(const SoftmaxJob& job, const SegmentPlan& plan, char* workspace,
                        Stream stream) {
  with_float_type(job.summary.dtype, [&](auto value) {
    using T = decltype(value);
    (job.shares.value == EntryValue::kSoftmax
         ? launch_softmax<SoftmaxColumn<T>>
         : launch_softmax<GradientColumn<T>>)(job, plan, workspace, stream);
  });
}

}  // namespace gpuops::kernels
