// An accumulator fragment is 16 rows and 64 columns of a warp's accumulators, which mma.sync and
// wgmma lay out alike. It passes through shared memory, so that a lane gets neighbouring columns.
#pragma once

#include "kernels/gemm/epilogue.cuh"
#include "kernels/gemm/sm80/ptx.cuh"

namespace gpuops::kernels::sm80 {

constexpr int kFragmentRows = 16, kFragmentColumns = 64;
constexpr int kFragmentBytes = kFragmentRows * kFragmentColumns * sizeof(float);
constexpr int kFragmentPerLane = kFragmentRows * kFragmentColumns / kWarp;

struct FragmentPlace {
  int row, column;          // of its corner
  int end_row, end_column;  // nothing is written from here on
};

struct StagedFragment {
  char* buffer;

  GPUOPS_DEVICE void stage(const float* acc) const {
#pragma unroll
    for (int i = 0; i < kFragmentPerLane; i += 2)
      *at<float2>(lane() / 4 + i / 2 % 2 * 8, i / 4 * 8 + lane() % 4 * 2) = {acc[i], acc[i + 1]};
  }

  // The swizzle spreads four rows of a column over the banks.
  template <class Vector>
  GPUOPS_DEVICE Vector* at(int row, int column) const {
    return reinterpret_cast<Vector*>(buffer + (row * kFragmentColumns + (column ^ row % 4 * 8)) *
                                                  sizeof(float));
  }
};

// Takes a fragment through the epilogue of backward. Eight lanes take a row, so a round has four.
template <class T>
class GradientFragment {
 public:
  // Past the edge it loads the edge again, since a branch would make it wait.
  GPUOPS_DEVICE void load(const Fusion& fusion, const FragmentPlace& place) {
    const int column = smaller(place.column + own_column(), place.end_column - 8);
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int row = smaller(place.row + own_row(round), place.end_row - 1);
      epilogues_[round].load(fusion.gradient, fusion.activation, place.end_column, row, column);
    }
    const int row = smaller(place.row + lane() % kFragmentRows, place.end_row - 1);
    scale_ = epilogues_[0].scale_of(fusion.gradient, row);
  }

  GPUOPS_DEVICE void finish(StagedFragment fragment, const Fusion& fusion,
                            const FragmentPlace& place) const {
    with_function(fusion.activation.function, [&](auto function) {
#pragma unroll
      for (int round = 0; round < kRounds; ++round)
        finish_round(function, fragment, fusion, place, round);
    });
  }

 private:
  static_assert(kDotSpan == kFragmentColumns);
  static constexpr int kRounds = kFragmentRows / 4;

  static GPUOPS_DEVICE int own_row(int round) { return 4 * round + lane() / 8; }
  static GPUOPS_DEVICE int own_column() { return lane() % 8 * 8; }

  template <class Function>
  GPUOPS_DEVICE void finish_round(Function function, StagedFragment fragment, const Fusion& fusion,
                                  const FragmentPlace& place, int round) const {
    const ActivationGradient& tensors = fusion.gradient;
    const int row = place.row + own_row(round), column = place.column + own_column();
    const int width = place.end_column;
    const float4 low = *fragment.at<float4>(own_row(round), own_column()),
                 high = *fragment.at<float4>(own_row(round), own_column() + 4);
    const float gradient[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    float dot = 0;
    const bool exists = row < place.end_row && column < width;
    const float scale = __shfl_sync(~0u, scale_, own_row(round));
    if (exists) {
      dot = epilogues_[round].finish(function, gradient, scale, tensors, fusion.activation, width,
                                     row, column);
    }
#pragma unroll
    for (int gap = 1; gap < 8; gap *= 2) dot += __shfl_xor_sync(~0u, dot, gap);
    if (exists && lane() % 8 == 0 && tensors.dots) {
      reinterpret_cast<float*>(
          tensors.dots)[int64_t{row} * ceil_div(width, kDotSpan) + column / kDotSpan] = dot;
    }
  }

  GradientEpilogue<T, 8> epilogues_[kRounds];
  float scale_;  // of the row that has this lane's number
};

}  // namespace gpuops::kernels::sm80
