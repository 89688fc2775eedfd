// Both paths add the rows that share a destination in the order of their indices, so the bits do
// not depend on the number of threads.
#include <numeric>

#include "cpu/cpu.h"
#include "cpu/simd/table.h"
#include "ops/diagnostics.h"

namespace gpuops::cpu {
namespace {

// Half types are summed in a float32 copy of the result block, one per thread.
constexpr int64_t kScratchBytes = 1 << 20;
// Each column of a column-major source is a stream, and the hardware prefetches this many.
constexpr int64_t kMaxStreams = 32;
// A block this small stays in L2 while the source streams past.
constexpr int64_t kCachedBlockBytes = 256 << 10;
// The placements of this many positions stay in L1.
constexpr int64_t kPositionsPerStretch = 512;

// Where each position in [begin, end) goes, and where it lies in the source.
void place(Placement* next, const ScatterJob& job, int64_t begin, int64_t end) {
  const Indices indices = job.indices;
  const Offsets<2> step = innermost_stride(job.positions);
  for_each_line(job.positions, begin, end, [&](Offsets<2> at, int64_t count) {
    for (int64_t i = 0; i < count; ++i) {
      *next++ = {checked_row(indices, at[kScatterIndex] + i * step[kScatterIndex]),
                 at[kScatterSource] + i * step[kScatterSource]};
    }
  });
}

std::unique_ptr<Placement[]> place_all(const ScatterJob& job) {
  const int64_t positions = count_points(job.positions);
  std::unique_ptr<Placement[]> placements(new Placement[positions]);
  parallel_for(positions, kBytesPerThread / sizeof(Placement),
               [&](int64_t begin, int64_t end) { place(&placements[begin], job, begin, end); });
  return placements;
}

// Places the positions of a batch only as they are added.
void add_in_stretches(const ScatterJob& job, int64_t batch, ResultBlock block) {
  Placement stretch[kPositionsPerStretch];
  block.placements = stretch;
  const int64_t begin = batch * job.per_batch(), end = begin + job.per_batch();
  for (int64_t first = begin; first < end; first += kPositionsPerStretch) {
    block.count = std::min(kPositionsPerStretch, end - first);
    block.starts = first == begin;
    block.finishes = first + block.count == end;
    place(stretch, job, first, first + block.count);
    simd().add_to_block(job, block);
  }
}

// Positions in the order of their keys, and otherwise in their own. Those of key k are at
// items[starts[k]] up to items[starts[k + 1]].
template <class Item>
struct Sorted {
  std::vector<int64_t> starts;
  std::unique_ptr<Item[]> items;
};

// A counting sort by batch, and then by band of 2^`band_bits` rows. It keeps keep(placement).
template <class Keep>
auto sort_by_band(const ScatterJob& job, int band_bits, Keep keep) {
  const auto placements = place_all(job);
  const int64_t per_batch = job.per_batch();
  const int64_t bands = ceil_div(job.indices.bound, int64_t{1} << band_bits);
  const auto for_each_named = [&](auto visit) {
    for (int64_t batch = 0; batch < job.batches; ++batch) {
      const Placement* first = &placements[batch * per_batch];
      for (const Placement* p = first; p != first + per_batch; ++p) {
        if (p->row >= 0) visit(batch * bands + (p->row >> band_bits), *p);
      }
    }
  };
  // Counting two places on, and filling one place on, leaves starts[key] at each key's start.
  using Item = decltype(keep(Placement{}));
  std::vector<int64_t> starts(job.batches * bands + 2);
  for_each_named([&](int64_t key, const Placement&) { ++starts[key + 2]; });
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  std::unique_ptr<Item[]> items(new Item[starts.back()]);
  for_each_named([&](int64_t key, const Placement& p) { items[starts[key + 1]++] = keep(p); });
  return Sorted<Item>{std::move(starts), std::move(items)};
}

// Whether neighbouring positions lie closer in the source than neighbouring columns do.
bool is_column_major(const ScatterJob& job) {
  const int64_t step = innermost_stride(job.positions)[kScatterSource];
  return step > 0 && step < kCacheLine && !job.inner.empty() &&
         job.inner[job.inner.size() - 1].stride[0] >= kCacheLine;
}

// Streams the source, adding each row where it belongs. One thread takes a whole block: a band of
// the result's rows by a panel of its columns, for one batch and one outer point.
void add_in_place(const ScatterJob& job) {
  note_kernel("scatter_in_place");
  const int64_t outer = count_points(job.outer), per_batch = job.per_batch();
  const int64_t bound = job.indices.bound, width = count_points(job.inner);
  const int64_t bytes = bytes_of(job.dtype);
  const int64_t columns = is_column_major(job) ? smaller(width, kMaxStreams) : width;
  const int64_t panels = ceil_div(width, columns);
  // Each band reads a column-major source again, so there a larger scratch pays.
  const int64_t scratch_bytes = larger(
      kScratchBytes, is_column_major(job) ? per_batch * width * bytes / 8 / thread_count() : 0);
  const int64_t fitting = larger(scratch_bytes / (columns * int64_t{sizeof(float)}), 1);
  const bool has_bands = is_half(job.dtype) && bound > fitting;
  const int band_bits = ceil_log2(fitting + 1) - 1;
  const int64_t rows = has_bands ? int64_t{1} << band_bits : bound, bands = ceil_div(bound, rows);

  Sorted<Placement> placed;
  if (has_bands) {
    placed = sort_by_band(job, band_bits, [](const Placement& p) { return p; });
  } else if (outer * panels > 1 || per_batch <= kPositionsPerStretch) {
    placed.items = place_all(job);  // a long table pays only if several blocks read it
  }
  const int64_t grain = kBytesPerThread / ((rows + per_batch / bands) * columns * bytes);
  parallel_for(job.batches * outer * bands * panels, grain, [&](int64_t begin, int64_t end) {
    std::vector<float> scratch(is_half(job.dtype) ? rows * columns : 0);
    for (int64_t i = begin; i < end; ++i) {
      const auto [strip, band] = divide(i, bands);
      const auto [point, panel] = divide(strip, panels);
      const auto [batch, outer_point] = divide(point, outer);
      const int64_t key = batch * bands + band, row = band * rows;
      const int64_t first = has_bands ? placed.starts[key] : batch * per_batch;
      const ResultBlock block{job.source + locate(job.outer, outer_point)[0],
                              placed.items ? placed.items.get() + first : nullptr,
                              has_bands ? placed.starts[key + 1] - first : per_batch,
                              job.result + point * bound * width * bytes,
                              scratch.data(),
                              row,
                              smaller(rows, bound - row),
                              panel * columns,
                              smaller(columns, width - panel * columns)};
      placed.items ? simd().add_to_block(job, block) : add_in_stretches(job, batch, block);
    }
  });
}

// Sorts the positions by destination, so that each result row is summed once and written once.
void sum_by_row(const ScatterJob& job) {
  note_kernel("scatter_by_row");
  const auto sorted = sort_by_band(job, 0, [](const Placement& p) { return p.offset; });
  const std::vector<int64_t>& starts = sorted.starts;
  const int64_t bound = job.indices.bound, rows = job.result_rows();

  // Work is counted in rows read plus rows written, so skewed indices still share out evenly.
  const int64_t outer = count_points(job.outer), work = rows + starts[rows];
  const int64_t row_bytes = count_points(job.inner) * bytes_of(job.dtype);
  const auto first_row_from = [&](int64_t done) {
    return std::partition_point(
               starts.data(), starts.data() + rows,
               [&](const int64_t& start) { return start + (&start - starts.data()) < done; }) -
           starts.data();
  };
  parallel_for(outer * work, kBytesPerThread / row_bytes, [&](int64_t begin, int64_t end) {
    for (int64_t point = begin / work; point * work < end; ++point) {
      const int64_t last = first_row_from(end - point * work);
      for (int64_t row = first_row_from(begin - point * work); row < last;) {
        const int64_t batch = row / bound, count = std::min(last, (batch + 1) * bound) - row;
        char* result = job.result + ((batch * outer + point) * bound + row % bound) * row_bytes;
        simd().sum_rows(job, {job.source + locate(job.outer, point)[0], sorted.items.get(),
                              &starts[row], count, result});
        row += count;
      }
    }
  });
}

bool suits_adding_in_place(const ScatterJob& job) {
  const int64_t row_bytes = count_points(job.inner) * bytes_of(job.dtype);
  const int64_t block_bytes = job.indices.bound * row_bytes;
  const bool fills_threads = job.batches * count_points(job.outer) >= thread_count() ||
                             job.per_batch() * row_bytes <= 2 * kBytesPerThread;
  return row_bytes < kCacheLine || is_column_major(job) ||
         (block_bytes <= kCachedBlockBytes && fills_threads);
}

}  // namespace

void run(const ScatterJob& job) {
  suits_adding_in_place(job) ? add_in_place(job) : sum_by_row(job);
}

}  // namespace gpuops::cpu
