// What the kernels of a filtering scatter_sum share: their arguments, and one thread's column.
#pragma once

#include "kernels/reduce/column_sums.cuh"

namespace gpuops::kernels {

// Within a chunk, a key or an entry holds a mixed row, a flag, and a place in the chunk.
constexpr uint32_t kFlag = kChunkLength, kPlaceMask = kChunkLength - 1;
constexpr int kEntryRowShift = kChunkBits + 1;
constexpr uint32_t kNoRow = 1u << 31;

struct Filter {
  ScatterLayout layout;
  FilterPlan plan;
  char* workspace;

  // [batches, chunks, kChunkLength]. Flagged, an entry's place is that of a partial sum.
  GPUOPS_DEVICE uint32_t* entries(uint32_t batch) const {
    return reinterpret_cast<uint32_t*>(workspace) + batch * plan.chunks * kChunkLength;
  }

  // [batches, chunks, kPartialsPerChunk, columns]
  template <class Sums>
  GPUOPS_DEVICE Sums* partials(uint32_t batch, uint32_t column) const {
    return reinterpret_cast<Sums*>(entries(layout.batches)) +
           batch * plan.chunks * kPartialsPerChunk * plan.columns + column;
  }

  // `row` is -1 for none.
  GPUOPS_DEVICE uint32_t entry_of(int64_t row, uint32_t place) const {
    return (row < 0 ? kNoRow : plan.mix(static_cast<uint32_t>(row)) << kEntryRowShift) | place;
  }

  GPUOPS_DEVICE int64_t index_offset(uint32_t batch, uint32_t position) const {
    return (batch * layout.per_batch + position) * layout.index_positions.stride[0];
  }
};

template <class T, bool IsPacked>
class FilterColumn {
  static constexpr int kCount = kWidestWord / sizeof(AccOf<T>);

 public:
  using Sum = ColumnSum<T, kCount>;
  // Values as they were loaded, or a partial sum. Either kind waits in the same registers.
  using Held = typename Sum::Sums;

  GPUOPS_DEVICE FilterColumn(const Filter& filter, uint32_t batch, uint32_t slice, int lane_bits)
      : number(slice << lane_bits | (threadIdx.x & ((1u << lane_bits) - 1))),
        exists(number < filter.plan.columns),
        filter_(filter) {
    const ScatterLayout& layout = filter.layout;
    const uint32_t outer = filter.plan.inner_columns.divide(number);
    first_ = (number - outer * gap()) * (IsPacked ? kCount : 1);
    source_ = layout.source + offset_in(layout.outer, outer) + first_ * layout.inner.stride[0] +
              batch * layout.per_batch * layout.source_positions.stride[0];
    result_ = reinterpret_cast<T*>(layout.result) +
              (batch * layout.outer_points + outer) * layout.indices.bound * filter.plan.width +
              first_;
  }

  GPUOPS_DEVICE void load(Held& held, uint32_t position) const {
    const char* const from = source_ + position * filter_.layout.source_positions.stride[0];
    if constexpr (IsPacked) {
      const auto values = *reinterpret_cast<const typename Sum::Stored*>(from);
      __builtin_memcpy(&held, &values, sizeof(values));
    } else {
#pragma unroll
      for (int v = 0; v < kCount; ++v) {
        if (!has(v)) continue;
        const T value =
            *reinterpret_cast<const T*>(from + v * gap() * filter_.layout.inner.stride[0]);
        __builtin_memcpy(&held.at[v], &value, sizeof(value));
      }
    }
  }

  // Adds what load() gave.
  static GPUOPS_DEVICE void add(Sum& sum, const Held& held) {
    const auto values = bit_cast<Pack<T, sizeof(Held) / sizeof(T)>>(held);
#pragma unroll
    for (int v = 0; v < kCount; ++v)
      sum.sums.at[v] += widen(values.at[IsPacked ? v : v * sizeof(AccOf<T>) / sizeof(T)]);
  }

  GPUOPS_DEVICE void store(uint32_t row, const Sum& sum) const {
    T* const to = result_ + row * filter_.plan.width;
    if constexpr (IsPacked) {
      *reinterpret_cast<typename Sum::Stored*>(to) = sum.rounded();
    } else {
#pragma unroll
      for (int v = 0; v < kCount; ++v) {
        if (has(v)) to[v * gap()] = narrow<T>(sum.sums.at[v]);
      }
    }
  }

  const uint32_t number;
  const bool exists;

 private:
  GPUOPS_DEVICE uint32_t gap() const { return filter_.plan.inner_columns.divisor; }
  GPUOPS_DEVICE bool has(int v) const { return v == 0 || first_ + v * gap() < filter_.plan.width; }

  const Filter& filter_;
  const char* source_;
  T* result_;
  uint32_t first_;
};

}  // namespace gpuops::kernels
