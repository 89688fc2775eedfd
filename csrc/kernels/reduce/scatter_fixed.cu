// scatter_sum for many narrow rows, in fixed point. plan/reduce/scatter_launch.h has the design.
#include "kernels/common/indices.cuh"
#include "kernels/common/pdl.h"
#include "kernels/launch.h"
#include "kernels/reduce/fixed_point.cuh"

namespace gpuops::kernels {
namespace {

constexpr int kCellBits = 10, kCells = 1 << kCellBits;
constexpr uint32_t kNoBin = ~0u;

struct FixedSums {
  ScatterLayout layout;
  FixedPlan plan;
  char* workspace;

  template <class T>
  GPUOPS_DEVICE auto* sums() const {
    return reinterpret_cast<typename FixedPoint<T>::Limbs*>(workspace);
  }

  GPUOPS_DEVICE uint32_t* largest() const {
    return reinterpret_cast<uint32_t*>(workspace + plan.largest_at);
  }

  template <class T>
  GPUOPS_DEVICE FixedPoint<T> scale_of(uint32_t bin) const {
    return {std::is_integral_v<T> ? 0 : largest()[bin], plan.limb_bits};
  }
};

// A thread's values of the source, and the bins of the result that they belong to.
template <class T>
struct Terms {
  T values[kTermsPerThread] = {};
  uint32_t bins[kTermsPerThread];

  GPUOPS_DEVICE Terms(const FixedSums& job, uint32_t first) {
    const ScatterLayout& layout = job.layout;
    const FixedPlan& plan = job.plan;
    const auto has = [&](int i) { return first + i * kFixedThreads < plan.terms; };
    uint32_t positions[kTermsPerThread];
#pragma unroll
    for (int i = 0; i < kTermsPerThread; ++i) {
      const uint32_t term = first + i * kFixedThreads, line = plan.width.divide(term);
      const uint32_t column = term - line * plan.width.divisor, outer = plan.positions.divide(line);
      positions[i] = line - outer * plan.positions.divisor;
      const uint32_t slice = plan.per_batch.divide(positions[i]) * layout.outer_points + outer;
      bins[i] = slice * layout.indices.bound * plan.width.divisor + column;
      if (!has(i)) continue;
      values[i] = *reinterpret_cast<const T*>(layout.source + outer * layout.outer.stride[0] +
                                              positions[i] * layout.source_positions.stride[0] +
                                              column * layout.inner.stride[0]);
    }
    int64_t index[kTermsPerThread];
    load_indices(index, layout.indices, has,
                 [&](int i) { return positions[i] * layout.index_positions.stride[0]; });
    RowFinder finder(layout.indices);
#pragma unroll
    for (int i = 0; i < kTermsPerThread; ++i) {
      const int64_t row = has(i) ? finder.row_of(index[i]) : -1;
      bins[i] = row < 0 ? kNoBin : bins[i] + row * plan.width.divisor;
    }
    finder.finish();
  }
};

template <class T, class Visit>
GPUOPS_DEVICE void for_each_share(const FixedSums& job, Visit visit) {
  constexpr uint32_t kPerBlock = kFixedThreads * kTermsPerThread;
  pdl_wait();
  for (uint32_t first = blockIdx.x * kPerBlock + threadIdx.x; first < job.plan.terms;
       first += gridDim.x * kPerBlock) {
    visit(Terms<T>(job, first));
  }
}

// Atomics on one address wait for one another. So a block first combines the terms of a bin in a
// cell of shared memory, if that bin is the first to ask for it. Frequent bins nearly always are.
template <int Words>
struct Cells {
  uint32_t bins[kCells];
  uint32_t words[Words][kCells];

  GPUOPS_DEVICE void clear() {
    for (int cell = threadIdx.x; cell < kCells; cell += kFixedThreads) {
      bins[cell] = kNoBin;
#pragma unroll
      for (auto& word : words) word[cell] = 0;
    }
    __syncthreads();
  }

  // -1 if another bin has the cell.
  GPUOPS_DEVICE int claim(uint32_t bin) {
    const int cell = (bin ^ bin >> kCellBits ^ bin >> 2 * kCellBits) % kCells;
    const uint32_t holder = atomicCAS(&bins[cell], kNoBin, bin);
    return holder == kNoBin || holder == bin ? cell : -1;
  }

  // Calls visit(cell, bin) once the block has combined all its terms.
  template <class Visit>
  GPUOPS_DEVICE void for_each_claimed(Visit visit) const {
    __syncthreads();
    for (int cell = threadIdx.x; cell < kCells; cell += kFixedThreads) {
      if (bins[cell] != kNoBin) visit(cell, bins[cell]);
    }
  }
};

__global__ void clear_kernel(Word16* words, uint32_t count) {
  pdl_wait();
  const uint32_t word = blockIdx.x * kFixedThreads + threadIdx.x;
  if (word < count) words[word] = {};
}

template <class T>
__global__ void __launch_bounds__(kFixedThreads)
    largest_kernel(const __grid_constant__ FixedSums job) {
  __shared__ Cells<1> cells;
  cells.clear();
  for_each_share<T>(job, [&](const Terms<T>& terms) {
#pragma unroll
    for (int i = 0; i < kTermsPerThread; ++i) {
      if (terms.bins[i] == kNoBin) continue;
      const uint32_t magnitude = magnitude_of(widen(terms.values[i]));
      if (const int cell = cells.claim(terms.bins[i]); cell >= 0) {
        atomicMax(&cells.words[0][cell], magnitude);
      } else {
        atomicMax(&job.largest()[terms.bins[i]], magnitude);
      }
    }
  });
  cells.for_each_claimed(
      [&](int cell, uint32_t bin) { atomicMax(&job.largest()[bin], cells.words[0][cell]); });
}

template <class T>
__global__ void __launch_bounds__(kFixedThreads) add_kernel(const __grid_constant__ FixedSums job) {
  constexpr int kLimbs = FixedPoint<T>::kLimbs;
  // Shared memory adds only 32 bits at once, so a cell has the halves of each limb.
  __shared__ Cells<2 * kLimbs> cells;
  cells.clear();
  for_each_share<T>(job, [&](const Terms<T>& terms) {
    FixedPoint<T> scales[kTermsPerThread] = {};
#pragma unroll
    for (int i = 0; i < kTermsPerThread; ++i) {
      if (terms.bins[i] != kNoBin) scales[i] = job.scale_of<T>(terms.bins[i]);
    }
#pragma unroll
    for (int i = 0; i < kTermsPerThread; ++i) {
      if (terms.bins[i] == kNoBin) continue;
      const auto term = scales[i].term_of(terms.values[i]);
      const int cell = cells.claim(terms.bins[i]);
#pragma unroll
      for (int l = 0; l < kLimbs; ++l) {
        if (cell < 0) {
          add_atomically(&job.sums<T>()[terms.bins[i]].at[l], term.at[l]);
          continue;
        }
        const auto low = static_cast<uint32_t>(term.at[l]);
        const bool carries = atomicAdd(&cells.words[2 * l][cell], low) + low < low;
        atomicAdd(&cells.words[2 * l + 1][cell], static_cast<uint32_t>(term.at[l] >> 32) + carries);
      }
    }
  });
  cells.for_each_claimed([&](int cell, uint32_t bin) {
#pragma unroll
    for (int l = 0; l < kLimbs; ++l) {
      add_atomically(&job.sums<T>()[bin].at[l],
                     uint64_t{cells.words[2 * l + 1][cell]} << 32 | cells.words[2 * l][cell]);
    }
  });
}

template <class T>
__global__ void round_kernel(const __grid_constant__ FixedSums job) {
  pdl_wait();
  const uint32_t bin = blockIdx.x * kFixedThreads + threadIdx.x;
  if (bin >= job.plan.bins) return;
  reinterpret_cast<T*>(job.layout.result)[bin] = job.scale_of<T>(bin).value_of(job.sums<T>()[bin]);
}

}  // namespace

void scatter_in_fixed_point(const ScatterLayout& layout, const FixedPlan& plan, char* workspace,
                            Stream stream) {
  const FixedSums job{layout, plan, workspace};
  const auto start = [&](auto kernel, int64_t threads, const auto&... arguments) {
    launch_pdl(kernel, ceil_div(threads, kFixedThreads), kFixedThreads, stream, arguments...);
  };
  const auto words = static_cast<uint32_t>(plan.workspace_bytes / kWidestWord);
  const int64_t adders = plan.blocks * kFixedThreads;
  start(clear_kernel, words, reinterpret_cast<Word16*>(workspace), words);
  with_summed_type(layout.dtype, [&](auto value) {
    using T = decltype(value);
    if constexpr (!std::is_integral_v<T>) start(largest_kernel<T>, adders, job);
    start(add_kernel<T>, adders, job);
    start(round_kernel<T>, plan.bins, job);
  });
}

}  // namespace gpuops::kernels
