// A block's list of keys in shared memory: sorting it, and summing the values that it names. A key
// is a row above a position. Keys are unique, so sorting undoes whatever order they came in.
#pragma once

#include "kernels/reduce/column_sums.cuh"
#include "kernels/reduce/key_sort.cuh"

namespace gpuops::kernels {

// Loads in flight per thread.
constexpr int kListBatch = 8;

// Threads form slices. The lanes of a slice take neighbouring columns.
template <int Threads, int Capacity>
struct KeyList {
  uint32_t* keys;  // aligned to 16 bytes
  uint32_t count;
  int row_shift, lane_bits;

  GPUOPS_DEVICE uint32_t row_at(uint32_t i) const { return keys[i] >> row_shift; }

  // The whole block must call this, after a barrier. It borrows the memory of sum_rows' heads.
  template <class Sums>
  GPUOPS_DEVICE void sort(Sums (&heads)[Threads]) const {
    static_assert(sizeof(heads) >= Capacity * sizeof(uint16_t));
    KeySort<Threads, Capacity>(keys, count).sort(reinterpret_cast<uint16_t*>(heads));
  }

  // Calls emit(first, sum) for each row of the sorted list, where `first` is the place of its first
  // key. Slices take equal shares of the list, whatever the rows are, so loads never wait for sums.
  // The whole block must call this. `heads` has room for one value for each thread.
  template <class Sum, class Reader, class Emit>
  GPUOPS_DEVICE void sum_rows(bool has_column, typename Sum::Sums* heads, const Reader& reader,
                              Emit emit) const {
    // Shorter shares end sooner, but leave more sums for the first slice of a long row to add.
    const uint32_t fewest = count <= 32 ? 2 : count <= 128 ? 4 : kListBatch;
    const uint32_t share = larger(ceil_div(count << lane_bits, Threads), fewest);
    const uint32_t first = (threadIdx.x >> lane_bits) * share;
    const uint32_t end = has_column ? smaller(first + share, count) : 0;
    // A row that began in an earlier slice leaves its sum in `heads`, for that slice to add.
    bool continues = first > 0 && first < end && row_at(first - 1) == row_at(first);
    uint32_t start = first;
    Sum sum;
#pragma unroll 1
    for (uint32_t i = first; i < end; i += kListBatch) {
      typename Reader::Held held[kListBatch] = {};
#pragma unroll
      for (int b = 0; b < kListBatch; ++b) {
        if (i + b < end) reader.load(held[b], keys[i + b]);
      }
#pragma unroll
      for (int b = 0; b < kListBatch; ++b) {
        const uint32_t next = i + b + 1;
        if (next > end) break;
        reader.add(sum, held[b], keys[i + b]);
        const bool ends_row = next == count || row_at(next) != row_at(i + b);
        if (!ends_row && !(continues && next == end)) continue;
        if (continues) {
          heads[threadIdx.x] = sum.sums;
        } else {
          emit(start, sum);
        }
        continues = false, start = next, sum = {};
      }
    }
    __syncthreads();
    if (start >= end) return;
    const uint32_t row = row_at(start);
    const uint32_t last = last_at_most(count, row, [this](uint32_t i) { return row_at(i); });
#pragma unroll 4
    for (uint32_t later = 1; later <= (last - first) / share; ++later) {
      sum.add(heads[threadIdx.x + (later << lane_bits)]);
    }
    emit(start, sum);
  }
};

}  // namespace gpuops::kernels
