// scatter_sum for small calls, in one launch or two. plan/reduce/scatter_launch.h has the design.
#include "kernels/common/indices.cuh"
#include "kernels/reduce/filter_column.cuh"
#include "kernels/reduce/key_list.cuh"

namespace gpuops::kernels {
namespace {

// Reads the flagged keys of one chunk.
template <class Column>
struct ChunkReader {
  using Held = typename Column::Held;
  const Column& column;
  uint32_t first_position;

  GPUOPS_DEVICE void load(Held& held, uint32_t key) const {
    if (key & kFlag) column.load(held, first_position + (key & kPlaceMask));
  }

  static GPUOPS_DEVICE void add(typename Column::Sum& sum, const Held& held, uint32_t) {
    Column::add(sum, held);
  }
};

template <class Column>
__global__ void __launch_bounds__(kChunkLength)
    combine_kernel(const __grid_constant__ Filter filter) {
  using Sum = typename Column::Sum;
  using Sums = typename Sum::Sums;
  __shared__ uint32_t combined_count;
  __shared__ Word16 key_words[kChunkLength / 4];
  __shared__ Sums heads[kChunkLength];
  const FilterPlan& plan = filter.plan;
  const uint32_t owner = plan.chunk_slices.divide(blockIdx.x),
                 slice = blockIdx.x - owner * plan.chunk_slices.divisor;
  const uint32_t batch = owner / plan.chunks, chunk = owner - batch * plan.chunks;
  const uint32_t first = chunk * kChunkLength, i = threadIdx.x;
  const Column column(filter, batch, slice, plan.chunk_lane_bits);
  const KeyList<kChunkLength, kChunkLength> list{key_words[0].at, kChunkLength, kEntryRowShift,
                                                 plan.chunk_lane_bits};
  pdl_wait();

  RowFinder finder(filter.layout.indices);
  const int64_t found =
      first + i < filter.layout.per_batch
          ? finder.row_of(filter.layout.indices.load(filter.index_offset(batch, first + i)))
          : -1;
  finder.finish();
  list.keys[i] = filter.entry_of(found, i);
  if (i == 0) combined_count = 0;
  list.sort(heads);

  const uint32_t key = list.keys[i], row = key >> kEntryRowShift;
  uint32_t alike = 0;
#pragma unroll
  for (int gap = 1 - kMinCombined; gap < kMinCombined; ++gap) {
    alike += i + gap < kChunkLength && list.row_at(i + gap) == row;
  }
  const bool is_combined = alike >= kMinCombined && !(key & kNoRow);
  const bool leads = is_combined && (i == 0 || list.row_at(i - 1) != row);
  if (leads) atomicAdd(&combined_count, 1u);
  // Combined rows start at least kMinCombined keys apart, so each has a partial sum of its own.
  const uint32_t partial = row << kEntryRowShift | kFlag | i / kMinCombined;
  if (slice == 0) filter.entries(batch)[first + i] = leads ? partial : is_combined ? kNoRow : key;
  __syncthreads();
  if (combined_count == 0) return;
  if (is_combined) list.keys[i] = key | kFlag;
  __syncthreads();

  Sums* const partials =
      filter.partials<Sums>(batch, column.number) + chunk * kPartialsPerChunk * plan.columns;
  list.template sum_rows<Sum>(column.exists, heads, ChunkReader<Column>{column, first},
                              [&](uint32_t start, const Sum& sum) {
                                if (list.keys[start] & kFlag)
                                  partials[start / kMinCombined * plan.columns] = sum.sums;
                              });
}

// Reads keys that hold a row, a chunk, the flag and a place: partial sums if flagged, else values.
template <class Column>
struct OwnerReader {
  using Held = typename Column::Held;
  const Column& column;
  const Held* partials;
  uint32_t columns, chunk_mask;

  GPUOPS_DEVICE void load(Held& held, uint32_t key) const {
    const uint32_t chunk = key >> kEntryRowShift & chunk_mask, place = key & kPlaceMask;
    if (key & kFlag) {
      held = partials[(chunk * kPartialsPerChunk + place) * columns];
    } else {
      column.load(held, chunk * kChunkLength + place);
    }
  }

  static GPUOPS_DEVICE void add(typename Column::Sum& sum, const Held& held, uint32_t key) {
    key& kFlag ? sum.add(held) : Column::add(sum, held);
  }
};

// Through the exponent of a float, which needs no instruction that a vendor might lack.
GPUOPS_DEVICE uint32_t lowest_bit(uint32_t bits) {
  return (bit_cast<uint32_t>(static_cast<float>(bits & (0 - bits))) >> 23) - 127;
}

// Lists the positions of a range of the rows that a block owns.
struct Collector {
  const Filter& filter;
  uint32_t *keys, *count;
  uint32_t batch, row_class, first_row, rows;

  GPUOPS_DEVICE void collect() const {
    filter.plan.combines ? collect_entries() : collect_indices();
  }

 private:
  // Keys past the end of the list are only counted.
  GPUOPS_DEVICE void append(uint32_t entry, uint32_t chunk) const {
    const uint32_t own = entry >> kEntryRowShift >> filter.plan.class_bits;
    if (own - first_row >= rows) return;
    const uint32_t at = atomicAdd(count, 1u);
    if (at >= kFilterListLength) return;
    keys[at] =
        (own << filter.plan.chunk_bits | chunk) << kEntryRowShift | (entry & (kFlag | kPlaceMask));
  }

  GPUOPS_DEVICE bool owns(uint32_t entry) const {
    return (entry & (kNoRow | filter.plan.class_mask() << kEntryRowShift)) == row_class
                                                                                  << kEntryRowShift;
  }

  GPUOPS_DEVICE void collect_indices() const {
    constexpr int kCount = kMaxUncombined / kFilterThreads;
    const auto position = [](int i) { return threadIdx.x + i * kFilterThreads; };
    const auto has = [&](int i) { return position(i) < filter.layout.per_batch; };
    int64_t index[kCount];
    load_indices(index, filter.layout.indices, has,
                 [&](int i) { return filter.index_offset(batch, position(i)); });
    RowFinder finder(filter.layout.indices);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (!has(i)) break;
      const uint32_t entry = filter.entry_of(finder.row_of(index[i]), position(i) & kPlaceMask);
      if (owns(entry)) append(entry, position(i) >> kChunkBits);
    }
    finder.finish();
  }

  GPUOPS_DEVICE void collect_entries() const {
    constexpr int kBatch = 4, kWordsPerChunk = kChunkLength / 4;
    const Word16* const words = reinterpret_cast<const Word16*>(filter.entries(batch));
    const uint32_t end = filter.plan.chunks * kWordsPerChunk;
#pragma unroll 1
    for (uint32_t first = threadIdx.x; first < end; first += kBatch * kFilterThreads) {
      Word16 held[kBatch];
#pragma unroll
      for (int b = 0; b < kBatch; ++b)
        held[b] = words[smaller(first + b * kFilterThreads, end - 1)];
      // Nearly all entries are another block's, so they are first sifted without a branch.
      uint32_t owned = 0;
#pragma unroll
      for (int i = 0; i < 4 * kBatch; ++i) owned |= uint32_t{owns(held[i / 4].at[i % 4])} << i;
      for (; owned; owned &= owned - 1) {
        const uint32_t i = lowest_bit(owned), word = first + i / 4 * kFilterThreads;
        if (word < end) append(words[word].at[i % 4], word / kWordsPerChunk);
      }
    }
  }
};

template <class Column>
__global__ void __launch_bounds__(kFilterThreads, 2)
    filter_kernel(const __grid_constant__ Filter filter) {
  using Sum = typename Column::Sum;
  __shared__ Word16 key_words[kFilterListLength / 4];
  __shared__ typename Sum::Sums heads[kFilterThreads];
  __shared__ uint32_t count;
  const FilterPlan& plan = filter.plan;
  const uint32_t owner = plan.slices.divide(blockIdx.x), batch = owner >> plan.class_bits;
  const uint32_t row_class = owner - (batch << plan.class_bits),
                 bound = filter.layout.indices.bound;
  const uint32_t own_rows = ((bound - 1) >> plan.class_bits) + 1;
  const Column column(filter, batch, blockIdx.x - owner * plan.slices.divisor, plan.lane_bits);
  const OwnerReader<Column> reader{
      column, plan.combines ? filter.partials<typename Sum::Sums>(batch, column.number) : nullptr,
      plan.columns, (1u << plan.chunk_bits) - 1};
  const auto row_of = [&](uint32_t own) { return plan.mix(own << plan.class_bits | row_class); };
  pdl_wait();

  // Writing a row twice costs less than finding out whether it has positions.
  for (uint32_t own = threadIdx.x >> plan.lane_bits; column.exists && own < own_rows;
       own += kFilterThreads >> plan.lane_bits) {
    if (row_of(own) < bound) column.store(row_of(own), {});
  }

  // Rows that overfill the list are taken in halves, until they thin out again. One row always
  // fits.
  for (Collector range{filter, key_words[0].at, &count, batch, row_class, 0, own_rows};
       range.first_row < own_rows;) {
    if (threadIdx.x == 0) count = 0;
    __syncthreads();
    range.collect();
    __syncthreads();
    const KeyList<kFilterThreads, kFilterListLength> list{
        range.keys, count, plan.chunk_bits + kEntryRowShift, plan.lane_bits};
    if (list.count > kFilterListLength) {
      range.rows = ceil_div(range.rows, 2);
      __syncthreads();
      continue;
    }
    list.sort(heads);
    list.template sum_rows<Sum>(column.exists, heads, reader, [&](uint32_t start, const Sum& sum) {
      column.store(row_of(list.row_at(start)), sum);
    });
    range.first_row += range.rows;
    if (list.count <= kFilterListLength / 2) range.rows *= 2;
  }
}

template <class Column>
void launch_filter(const Filter& filter, Stream stream) {
  const FilterPlan& plan = filter.plan;
  if (plan.combines) {
    const int64_t blocks = int64_t{filter.layout.batches} * plan.chunks * plan.chunk_slices.divisor;
    launch_pdl(combine_kernel<Column>, blocks, kChunkLength, stream, filter);
  }
  launch_pdl(filter_kernel<Column>, plan.blocks, kFilterThreads, stream, filter);
}

}  // namespace

void scatter_by_filter(const ScatterLayout& layout, const FilterPlan& plan, char* workspace,
                       Stream stream) {
  const Filter filter{layout, plan, workspace};
  with_summed_type(layout.dtype, [&](auto value) {
    using T = decltype(value);
    plan.is_packed ? launch_filter<FilterColumn<T, true>>(filter, stream)
                   : launch_filter<FilterColumn<T, false>>(filter, stream);
  });
}

}  // namespace gpuops::kernels
