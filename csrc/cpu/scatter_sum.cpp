// Both paths add the rows that share a destination in the order of their indices, so the bits do
// not depend on the number of threads.
#include "cpu/cpu.h"
#include "cpu/simd/table.h"
#include "ops/diagnostics.h"

namespace gpuops::cpu {
namespace {

// Half types are summed in a float32 copy of the result slab, one per thread.
constexpr int64_t kMostScratchBytes = 1 << 20;
// A slab this small stays in the second-level cache while the source streams past.
constexpr int64_t kCachedSlabBytes = 256 << 10;
// The placements of this many positions stay in the first-level cache.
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
void add_in_stretches(const ScatterJob& job, int64_t batch, Slab slab) {
  Placement stretch[kPositionsPerStretch];
  slab.placements = stretch;
  const int64_t begin = batch * job.per_batch(), end = begin + job.per_batch();
  for (int64_t first = begin; first < end; first += kPositionsPerStretch) {
    slab.count = std::min(kPositionsPerStretch, end - first);
    slab.starts = first == begin;
    slab.finishes = first + slab.count == end;
    place(stretch, job, first, first + slab.count);
    simd().add_to_slab(job, slab);
  }
}

// Streams the source once, adding each row where it belongs. One thread takes a whole slab: the
// [bound, inner] part of the result for one batch and one outer point.
void add_in_place(const ScatterJob& job) {
  note_kernel("scatter_in_place");
  const int64_t outer = count_points(job.outer), per_batch = job.per_batch();
  const int64_t row_bytes = count_points(job.inner) * bytes_of(job.number);
  const int64_t slab_bytes = job.indices.bound * row_bytes;
  const int64_t grain = kBytesPerThread / (slab_bytes + per_batch * row_bytes);
  // A long table of placements pays only if several slabs read it.
  const auto placements = outer > 1 || per_batch <= kPositionsPerStretch ? place_all(job) : nullptr;
  parallel_for(job.batches * outer, grain, [&](int64_t begin, int64_t end) {
    std::vector<float> scratch(is_half(job.number) ? slab_bytes / 2 : 0);
    for (int64_t i = begin; i < end; ++i) {
      const Slab slab{job.source + locate(job.outer, i % outer)[0],
                      placements ? &placements[i / outer * per_batch] : nullptr, per_batch,
                      job.result + i * slab_bytes, scratch.data()};
      placements ? simd().add_to_slab(job, slab) : add_in_stretches(job, i, slab);
    }
  });
}

// Sorts the positions by destination, so that each result row is summed once and written once.
void sum_by_row(const ScatterJob& job) {
  note_kernel("scatter_by_row");
  const auto placements = place_all(job);
  const int64_t bound = job.indices.bound, per_batch = job.per_batch(), rows = job.result_rows();
  const auto for_each_named = [&](auto visit) {
    for (int64_t batch = 0; batch < job.batches; ++batch) {
      const Placement* first = &placements[batch * per_batch];
      for (const Placement* p = first; p != first + per_batch; ++p) {
        if (p->row >= 0) visit(batch * bound + p->row, p->offset);
      }
    }
  };
  // Counting two places on, and filling one place on, leaves starts[row] at each row's start.
  std::vector<int64_t> starts(rows + 2);
  for_each_named([&](int64_t row, int64_t) { ++starts[row + 2]; });
  for (int64_t row = 2; row < rows + 2; ++row) starts[row] += starts[row - 1];
  const std::unique_ptr<int64_t[]> offsets(new int64_t[starts.back()]);
  for_each_named([&](int64_t row, int64_t offset) { offsets[starts[row + 1]++] = offset; });

  // Work is counted in rows read plus rows written, so skewed indices still share out evenly.
  const int64_t outer = count_points(job.outer), work = rows + starts[rows];
  const int64_t row_bytes = count_points(job.inner) * bytes_of(job.number);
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
        simd().sum_rows(job, {job.source + locate(job.outer, point)[0], offsets.get(), &starts[row],
                              count, result});
        row += count;
      }
    }
  });
}

bool suits_adding_in_place(const ScatterJob& job) {
  const int64_t row_bytes = count_points(job.inner) * bytes_of(job.number);
  const int64_t slab_bytes = job.indices.bound * row_bytes;
  if (is_half(job.number) && 2 * slab_bytes > kMostScratchBytes) return false;
  const bool fills_threads = job.batches * count_points(job.outer) >= thread_count() ||
                             job.per_batch() * row_bytes <= 2 * kBytesPerThread;
  return row_bytes < kCacheLine || (slab_bytes <= kCachedSlabBytes && fills_threads);
}

}  // namespace

void scatter_sum(const ScatterJob& job) {
  suits_adding_in_place(job) ? add_in_place(job) : sum_by_row(job);
}

}  // namespace gpuops::cpu
