// scatter_sum for small calls, in one launch. core/scatter_launch.h has the design.
#include "kernels/portable/column_sums.cuh"
#include "kernels/portable/indices.cuh"

namespace gpuops::kernels {
namespace {

// A row with more positions than this is summed by the whole block.
constexpr uint32_t kLongestLoneSum = 32;
constexpr int kScanBatch = 4;

// A key is the row among the block's own, above the position in the batch. Keys are unique, so
// sorting them undoes the arbitrary order in which threads append.
struct ScanMemory {
  uint32_t keys[kScanListLength];
  uint32_t long_rows[kScanListLength / kLongestLoneSum];
  uint32_t key_count, long_row_count;
  Word16 exchange[kScanThreads];
};

GPUOPS_DEVICE void sort_keys(uint32_t* keys, uint32_t count) {
  uint32_t length = 1;
  while (length < count) length *= 2;
  for (uint32_t i = count + threadIdx.x; i < length; i += kScanThreads) keys[i] = ~0u;
  __syncthreads();
  for (uint32_t merged = 2; merged <= length; merged *= 2) {
    for (uint32_t gap = merged / 2; gap > 0; gap /= 2) {
      for (uint32_t pair = threadIdx.x; pair < length / 2; pair += kScanThreads) {
        const uint32_t i = 2 * pair - (pair & (gap - 1)), low = keys[i], high = keys[i + gap];
        if ((low > high) == ((i & merged) == 0)) keys[i] = high, keys[i + gap] = low;
      }
      __syncthreads();
    }
  }
}

GPUOPS_DEVICE uint32_t count_below(const uint32_t* keys, uint32_t count, uint32_t key) {
  uint32_t below = 0;
  while (count > 0) {
    const uint32_t half = count / 2;
    below += keys[below + half] < key ? count - half : 0;
    count = half;
  }
  return below;
}

// A block's threads form slices. The lanes of a slice take the columns of the block's slab.
template <class Sum>
class RowOwner {
 public:
  GPUOPS_DEVICE RowOwner(const ScatterLayout& layout, const ScanPlan& plan, char* carry,
                         ScanMemory& memory)
      : layout_(layout), plan_(plan), carry_(reinterpret_cast<Sums*>(carry)), memory_(memory) {
    const uint32_t owner = blockIdx.x / plan.slabs;
    row_class_ = owner & ((1u << plan.class_bits) - 1);
    const uint32_t batch = owner >> plan.class_bits;
    first_position_ = batch * layout.per_batch;
    const int64_t column = (int64_t{blockIdx.x % plan.slabs} << plan.lane_bits) + lane();
    const Division place = divide(column, layout.inner_columns);
    source_ = column < layout.columns() ? source_column(layout, place.quotient, place.remainder)
                                        : nullptr;
    first_result_ =
        ((batch * layout.outer_points + place.quotient) * layout.indices.bound + row_class_) *
            layout.inner_columns +
        place.remainder;
  }

  // Appends the keys of kScanListLength positions. Keys past the list's end are only counted.
  GPUOPS_DEVICE void collect(uint32_t start) const {
    constexpr int kCount = kScanListLength / kScanThreads;
    const uint32_t first = start + threadIdx.x, end = layout_.per_batch, base = first_position_;
    const auto has = [first, end](int i) { return first + i * kScanThreads < end; };
    const int64_t stride = layout_.index_positions.stride[0];
    int64_t index[kCount];
    load_indices(index, layout_.indices, has, [base, first, stride](int i) {
      return (base + first + i * kScanThreads) * stride;
    });
    RowFinder finder(layout_.indices);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const auto row = static_cast<int32_t>(has(i) ? finder.row_of(index[i]) : -1);
      if (row < 0 || (row & ((1u << plan_.class_bits) - 1)) != row_class_) continue;
      const uint32_t at = atomicAdd(&memory_.key_count, 1u);
      if (at >= kScanListLength) continue;
      memory_.keys[at] = key_of(row >> plan_.class_bits) | (first + i * kScanThreads);
    }
    finder.finish();
  }

  // Adds the listed positions to every row of the block. Between lists, sums wait in carry_.
  GPUOPS_DEVICE void sum_list(uint32_t count, bool is_first, bool is_last) const {
    if (threadIdx.x == 0) memory_.long_row_count = 0;
    sort_keys(memory_.keys, count);
    const uint32_t rows =
        (layout_.indices.bound - row_class_ + (1u << plan_.class_bits) - 1) >> plan_.class_bits;
    for (uint32_t row = slice(); source_ && row < rows; row += slices()) {
      const uint32_t first = count_below(memory_.keys, count, key_of(row));
      const uint32_t length =
          first < count && memory_.keys[first] < key_of(row + 1)
              ? count_below(memory_.keys + first, smaller(count - first, kLongestLoneSum + 1),
                            key_of(row + 1))
              : 0;
      if (length <= kLongestLoneSum) {
        store(row, sum_keys(first, first + length, 1), is_first, is_last);
      } else if (lane() == 0) {
        memory_.long_rows[atomicAdd(&memory_.long_row_count, 1u)] = row;
      }
    }
    __syncthreads();
    for (uint32_t i = 0; i < memory_.long_row_count; ++i) {
      const uint32_t row = memory_.long_rows[i];
      const uint32_t first = count_below(memory_.keys, count, key_of(row));
      const uint32_t end = source_ ? count_below(memory_.keys, count, key_of(row + 1)) : 0;
      Sum sum = sum_keys(first + slice(), end, slices());
      add_across_slices(sum);
      if (source_ && slice() == 0) store(row, sum, is_first, is_last);
    }
  }

 private:
  using Sums = typename Sum::Sums;

  GPUOPS_DEVICE uint32_t lane() const { return threadIdx.x & ((1u << plan_.lane_bits) - 1); }
  GPUOPS_DEVICE uint32_t slice() const { return threadIdx.x >> plan_.lane_bits; }
  GPUOPS_DEVICE uint32_t slices() const { return kScanThreads >> plan_.lane_bits; }
  GPUOPS_DEVICE uint32_t key_of(uint32_t row) const { return row << plan_.position_bits; }

  GPUOPS_DEVICE Sum sum_keys(uint32_t first, uint32_t end, uint32_t step) const {
    const uint32_t* keys = memory_.keys;
    const uint32_t base = first_position_, mask = key_of(1) - 1;
    Sum sum;
    sum.template add_rows<kScanBatch>(
        source_, layout_.source_positions.stride[0], first, end, step,
        [keys, base, mask](uint32_t i) { return base + (keys[i] & mask); });
    return sum;
  }

  // Leaves the total in slice 0. In each round, the upper half of the slices hands its sums down.
  GPUOPS_DEVICE void add_across_slices(Sum& sum) const {
    static_assert(sizeof(Sums) * (kScanThreads / 2) <= sizeof(memory_.exchange));
    Sums* const exchange = reinterpret_cast<Sums*>(memory_.exchange);
    for (uint32_t half = kScanThreads / 2; half >> plan_.lane_bits > 0; half /= 2) {
      if (threadIdx.x >= half && threadIdx.x < 2 * half) exchange[threadIdx.x - half] = sum.sums;
      __syncthreads();
      if (threadIdx.x < half) sum.add(exchange[threadIdx.x]);
      __syncthreads();
    }
  }

  GPUOPS_DEVICE void store(uint32_t row, Sum sum, bool is_first, bool is_last) const {
    const int64_t at = first_result_ + (int64_t{row} << plan_.class_bits) * layout_.inner_columns;
    if (!is_first) sum.add(carry_[at]);
    if (is_last) {
      reinterpret_cast<typename Sum::Stored*>(layout_.result)[at] = sum.rounded();
    } else {
      carry_[at] = sum.sums;
    }
  }

  const ScatterLayout& layout_;
  const ScanPlan& plan_;
  Sums* const carry_;
  ScanMemory& memory_;
  const char* source_;  // null for a lane past the last column
  int64_t first_result_;
  uint32_t row_class_, first_position_;
};

template <class Sum>
__global__ void __launch_bounds__(kScanThreads)
    scan_kernel(const GPUOPS_IN_PLACE ScatterLayout layout, const GPUOPS_IN_PLACE ScanPlan plan,
                char* carry) {
  __shared__ ScanMemory memory;
  const RowOwner<Sum> owner(layout, plan, carry, memory);
  for (uint32_t start = 0; start < layout.per_batch;) {
    const bool is_first = start == 0;
    if (threadIdx.x == 0) memory.key_count = 0;
    __syncthreads();
    // A stretch that overfills the list is dropped, and starts the next list.
    uint32_t count = 0;
    for (; start < layout.per_batch; start += kScanListLength) {
      owner.collect(start);
      __syncthreads();
      const uint32_t collected = memory.key_count;
      __syncthreads();
      if (collected > kScanListLength) break;
      count = collected;
    }
    owner.sum_list(count, is_first, start >= layout.per_batch);
  }
}

}  // namespace

void scatter_by_scan(const ScatterLayout& layout, const ScanPlan& plan, char* carry,
                     Stream stream) {
  with_column_type(layout, [&](auto sum) {
    launch(scan_kernel<decltype(sum)>, plan.blocks, kScanThreads, stream, layout, plan, carry);
  });
}

}  // namespace gpuops::kernels
