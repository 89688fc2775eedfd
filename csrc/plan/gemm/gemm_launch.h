// A batch of products as kernel arguments.
#pragma once

#include "plan/gemm/gemm.h"

namespace gpuops {

// A tensor map has room for two batch dimensions. The host loops over any more.
constexpr size_t kBatchAxes = 2;

struct TileShape {
  int rows, columns;
  // Each consumer warpgroup takes a whole tile, and stores it while the other one multiplies.
  bool is_ping_pong = false;
};

struct GemmLaunch {
  GemmDTypes dtypes;
  int64_t m, n, k;
  Matrix matrix[4];  // by GemmOperand
  int64_t batch_size[kBatchAxes];
  int64_t batch_stride[kBatchAxes][4];
  bool is_invariant;  // as in Gemm

  GPUOPS_HOST_DEVICE int64_t batch() const { return batch_size[0] * batch_size[1]; }

  // Whether c is in the accumulator's dtype, and that is not a's. Its rows are then padded to
  // pairs.
  GPUOPS_HOST_DEVICE bool has_accumulator_result() const { return dtypes[kC] != dtypes[kA]; }

  // The operand of the product at (inner, outer) in the batch.
  template <class T>
  GPUOPS_HOST_DEVICE Matrix operand(GemmOperand which, int64_t inner, int64_t outer) const {
    Matrix moved = matrix[which];
    const size_t bytes = which == kC && has_accumulator_result() ? sizeof(AccOf<T>) : sizeof(T);
    moved.data += (inner * batch_stride[0][which] + outer * batch_stride[1][which]) * bytes;
    return moved;
  }

  // The same numbers, computed as c^T = b^T a^T + bias^T.
  GemmLaunch transposed() const {
    GemmLaunch swapped = *this;
    std::swap(swapped.m, swapped.n);
    std::swap(swapped.matrix[kA], swapped.matrix[kB]);
    std::swap(swapped.dtypes.of[kA], swapped.dtypes.of[kB]);
    for (Matrix& each : swapped.matrix) each = each.transposed();
    for (auto& strides : swapped.batch_stride) std::swap(strides[kA], strides[kB]);
    return swapped;
  }
};

// The row length of partial sums, which are written in pairs.
GPUOPS_HOST_DEVICE int64_t partial_pitch(int64_t n) { return round_up(n, 2); }

// A product whose K is split leaves its sums as [splits, batch, m, partial_pitch(n)].
template <class Sum>
GPUOPS_HOST_DEVICE Matrix partial_sums(const GemmLaunch& gemm, char* partials, int64_t split,
                                       int64_t entry) {
  const int64_t pitch = partial_pitch(gemm.n);
  return {partials + (split * gemm.batch() + entry) * gemm.m * pitch * sizeof(Sum), pitch, 1};
}

inline int64_t partial_bytes(const GemmLaunch& gemm, int splits) {
  return splits * gemm.batch() * gemm.m * partial_pitch(gemm.n) *
         bytes_of(accumulator_of(gemm.dtypes[kA]));
}

// From 1 to `wanted`, and few enough that the partial sums stay in L2.
inline int64_t max_splits(const GemmLaunch& gemm, int64_t wanted) {
  constexpr int64_t kMaxPartialBytes = 24 << 20;
  if (wanted < 2 || gemm.is_invariant) return 1;
  return std::clamp<int64_t>(kMaxPartialBytes / partial_bytes(gemm, 1), 1, wanted);
}

// Of the first product of a batch.
inline GemmLaunch launch_of(const Gemm& gemm) {
  return {gemm.dtypes, gemm.m, gemm.n,           gemm.k, {gemm.a, gemm.b, gemm.bias, gemm.c},
          {1, 1},      {},     gemm.is_invariant};
}

template <class Visit>
void for_each_gemm_launch(const Gemm& gemm, Visit&& visit) {
  Axes<4> axes = gemm.batch;
  // The longest axes go to the kernel.
  if (axes.size() > kBatchAxes) {
    std::stable_sort(axes.begin(), axes.end(), [](auto& a, auto& b) { return a.size > b.size; });
  }
  while (axes.size() < kBatchAxes) axes.push_back({1, {}});
  for (int64_t i = 0; i < count_points(axes) / axes[0].size / axes[1].size; ++i) {
    GemmLaunch launch = launch_of(gemm.part(locate(axes, i, kBatchAxes)));
    for (size_t a = 0; a < kBatchAxes; ++a) {
      launch.batch_size[a] = axes[a].size;
      std::copy(axes[a].stride.begin(), axes[a].stride.end(), launch.batch_stride[a]);
    }
    visit(launch);
  }
}

}  // namespace gpuops
