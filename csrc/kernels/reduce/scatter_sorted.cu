// scatter_sum from sorted positions, in the layouts and dtypes that segment_reduce.cu does not
// take. plan/reduce/scatter_launch.h has the design.
#include "kernels/common/indices.cuh"
#include "kernels/reduce/column_sums.cuh"

namespace gpuops::kernels {
namespace {

constexpr int kSumThreads = 256;
// Loads in flight per thread. Most owners have few rows to add, and gain more from occupancy.
constexpr int kOwnerBatch = 4, kPartialBatch = 8;

struct SortedSums : SortedPositions {
  char* workspace;
  SortedPlan plan;

  template <class Sums>
  GPUOPS_DEVICE Sums* partials(int level) const {
    return reinterpret_cast<Sums*>(workspace + plan.level_at[level]);
  }
};

GPUOPS_DEVICE int64_t thread_number() { return int64_t{blockIdx.x} * kSumThreads + threadIdx.x; }

__global__ void keys_kernel(const __grid_constant__ ScatterLayout layout, int32_t* keys) {
  pdl_wait();
  if (thread_number() >= layout.positions()) return;
  const auto position = static_cast<uint32_t>(thread_number());
  RowFinder finder(layout.indices);
  const int64_t row =
      finder.row_of(layout.indices.load(offset_in(layout.index_positions, position)));
  keys[position] = row < 0 ? -1 : position / layout.per_batch * layout.indices.bound + row;
  finder.finish();
}

template <int Batch, class Sum>
GPUOPS_DEVICE void add_sorted_rows(Sum& sum, const Nest& nest, const char* column,
                                   const uint32_t* positions, uint32_t first, uint32_t end) {
  if (nest.rank <= 1) {
    return sum.template add_rows<Batch>(column, nest.stride[0], positions, first, end);
  }
#pragma unroll 1
  for (; first < end; ++first) {
    sum.add(
        *reinterpret_cast<const typename Sum::Stored*>(column + offset_in(nest, positions[first])));
  }
}

template <class Sum>
__global__ void __launch_bounds__(kSumThreads)
    partials_kernel(const __grid_constant__ ScatterLayout layout,
                    const __grid_constant__ SortedSums sorted, int level) {
  using Sums = typename Sum::Sums;
  pdl_wait();
  const Division place = divide(thread_number(), layout.columns());
  const int bits = level * kFanOutBits;
  if (place.quotient >= layout.positions() >> bits) return;
  const auto stretch = static_cast<uint32_t>(place.quotient);
  const int32_t key = sorted.keys[sorted.order[stretch << bits]];
  if (key < 0 || key != sorted.keys[sorted.order[((stretch + 1) << bits) - 1]]) return;

  Sum sum;
  const uint32_t first = stretch * kFanOut;
  if (level == 1) {
    const Division column = divide(place.remainder, layout.inner_columns);
    add_sorted_rows<kPartialBatch>(sum, layout.source_positions,
                                   source_column(layout, column.quotient, column.remainder),
                                   sorted.order, first, first + kFanOut);
  } else {
    sum.template add_partials<kOwnerBatch>(sorted.partials<Sums>(level - 1) + place.remainder,
                                           layout.columns(), first, first + kFanOut);
  }
  sorted.partials<Sums>(level)[thread_number()] = sum.sums;
}

// Threads are laid out along the result. At each level, an owner adds what lies before and after
// the stretches that the next level has summed.
template <class Sum>
__global__ void __launch_bounds__(kSumThreads)
    owner_kernel(const __grid_constant__ ScatterLayout layout,
                 const __grid_constant__ SortedSums sorted) {
  pdl_wait();
  if (thread_number() >= layout.rows() * layout.columns()) return;
  const Division inner = divide(thread_number(), layout.inner_columns);
  int64_t key = inner.quotient, outer = 0;
  if (layout.outer_points > 1) {
    const Division row = divide(inner.quotient, layout.indices.bound);
    const Division batch = divide(row.quotient, layout.outer_points);
    key = batch.quotient * layout.indices.bound + row.remainder;
    outer = batch.remainder;
  }
  uint32_t first = key > 0 ? sorted.offsets[key - 1] : 0, end = sorted.offsets[key];
  const char* const column = source_column(layout, outer, inner.remainder);

  Sum sum;
#pragma unroll 1
  for (int level = 0; first < end; ++level) {
    uint32_t next_first = ceil_div(first, kFanOut), next_end = end / kFanOut;
    const bool climbs = level < sorted.plan.levels && next_first < next_end;
#pragma unroll 1
    for (int side = 0; side < (climbs ? 2 : 1); ++side) {
      const uint32_t from = side == 0 ? first : next_end * kFanOut;
      const uint32_t to = side == 0 && climbs ? next_first * kFanOut : end;
      if (level == 0) {
        add_sorted_rows<kOwnerBatch>(sum, layout.source_positions, column, sorted.order, from, to);
      } else {
        sum.template add_partials<kOwnerBatch / 2>(sorted.partials<typename Sum::Sums>(level) +
                                                       outer * layout.inner_columns +
                                                       inner.remainder,
                                                   layout.columns(), from, to);
      }
    }
    if (!climbs) break;
    first = next_first, end = next_end;
  }
  reinterpret_cast<typename Sum::Stored*>(layout.result)[thread_number()] = sum.rounded();
}

}  // namespace

void make_scatter_keys(const ScatterLayout& layout, int32_t* keys, Stream stream) {
  launch_pdl(keys_kernel, ceil_div(layout.positions(), kSumThreads), kSumThreads, stream, layout,
             keys);
}

void scatter_sorted(const ScatterLayout& layout, const SortedPlan& plan,
                    const SortedPositions& positions, char* workspace, Stream stream) {
  const SortedSums sorted{positions, workspace, plan};
  const auto blocks = [](int64_t threads) { return ceil_div(threads, kSumThreads); };
  with_column_type(layout, [&](auto sum) {
    for (int level = 1; level <= plan.levels; ++level) {
      const int64_t stretches = layout.positions() >> (level * kFanOutBits);
      launch_pdl(partials_kernel<decltype(sum)>, blocks(stretches * layout.columns()), kSumThreads,
                 stream, layout, sorted, level);
    }
    launch_pdl(owner_kernel<decltype(sum)>, blocks(layout.rows() * layout.columns()), kSumThreads,
               stream, layout, sorted);
  });
}

}  // namespace gpuops::kernels
