// A block of a skinny product takes a strip of one weight's columns, and its warps share out K. To
// be invariant they sum it in order, which gives the bits that the grouped kernels give.
#pragma once

#include "kernels/gemm/epilogue.cuh"
#include "kernels/gemm/sm80/skinny_steps.cuh"

namespace gpuops::kernels::sm80 {

template <class T, class Step, bool InOrder = false>
class StripProduct {
  static constexpr int kTiles = Step::kWeightTiles * Step::kRowTiles;

 public:
  static constexpr int kRows = Step::kRowTiles * kSkinnyTileRows;
  // Of dynamic shared memory, for each warp.
  static constexpr int kSharedBytes = skinny_sum_bytes(Step::kRowTiles, 2 * Step::kSide);

  // `leading_step` is how much of the end of K an invariant product sums first.
  GPUOPS_DEVICE StripProduct(const typename Step::Weights& weights, int64_t matrix,
                             const Strip& strip, int k, int leading_step = 0)
      : columns_(weights, matrix, strip),
        end_k_(k),
        lead_(InOrder ? round_up(leading_step, Step::kStepK) : 0),
        last_k_(lead_ ? (k - 1) / leading_step * leading_step : k) {}

  // Comes before each multiply(). It reads no row, so it may come before the rows are written.
  GPUOPS_DEVICE void start() {
    const auto place = columns_.locate(stretch_of(first_k()));
#pragma unroll
    for (int part = 0; part < Step::kParts; ++part) step_.load(columns_, place, part);
  }

  // A lane's rows. row_at(i) gives each of kRows, or null for zeros.
  struct Rows {
    const T* at[Step::kRowTiles];

    template <class RowAt>
    GPUOPS_DEVICE explicit Rows(RowAt row_at) {
#pragma unroll
      for (int i = 0; i < Step::kRowTiles; ++i) at[i] = row_at(i * kSkinnyTileRows + lane() / 4);
    }
  };

  // The whole block must call it.
  GPUOPS_DEVICE void multiply(const Rows& rows) {
    step_.load_rows(rows.at, stretch_of(first_k()));

    float acc[kTiles][4] = {};
    const int end = lead_ + last_k_;
#pragma unroll 1
    for (int k = first_k(); k < end; k += round_k()) {
      const int next = k + round_k();
      const auto place = columns_.locate(stretch_of(next));
#pragma unroll
      for (int part = 0; part < Step::kParts; ++part) {
        if constexpr (InOrder) {
          multiply_in_turn(acc, k == 0, k + Step::kStepK >= end);
        } else {
          step_.multiply(columns_, part, acc);
        }
        if (next < end) step_.load(columns_, place, part);
      }
      if (next < end) step_.load_rows(rows.at, stretch_of(next));
    }
#pragma unroll
    for (int i = 0; i < kTiles * 4; ++i) {
      const int row = i / 4 / Step::kWeightTiles * kSkinnyTileRows + lane() % 4 * 2 + i % 2;
      partials()[warp()][row][Step::column_of(i / 4 % Step::kWeightTiles, i % 4)] =
          acc[i / 4][i % 4];
    }
    __syncthreads();
  }

  // After multiply(), and until a barrier lets the next one begin. `place` is in the strip, and a
  // multiple of Count.
  template <int Count = 1>
  static GPUOPS_DEVICE Pack<float, Count> sums(int row, int place) {
    Pack<float, Count> total = {};
#pragma unroll 4
    for (int w = 0; w < warps(); ++w) {
      const auto own = *reinterpret_cast<const Pack<float, Count>*>(&partials()[w][row][place]);
#pragma unroll
      for (int i = 0; i < Count; ++i) total.at[i] += own.at[i];
    }
    return total;
  }

 private:
  using Partials = float[kRows][kSharedBytes / kRows / sizeof(float)];

  static GPUOPS_DEVICE Partials* partials() {
    extern __shared__ __align__(16) float warps_sums[];
    return reinterpret_cast<Partials*>(warps_sums);
  }

  static GPUOPS_DEVICE int warp() { return threadIdx.x / kWarp; }
  static GPUOPS_DEVICE int warps() {
    return Step::kTakesFewerWarps ? blockDim.x / kWarp : Step::kWarps;
  }
  static GPUOPS_DEVICE int round_k() { return warps() * Step::kStepK; }
  static GPUOPS_DEVICE int first_k() { return warp() * Step::kStepK; }

  // The end of K, if it is summed first, takes up the first `lead_` of k.
  GPUOPS_DEVICE Stretch stretch_of(int k) const {
    return InOrder && k < lead_ ? Stretch{last_k_ + k, end_k_} : Stretch{k - lead_, last_k_};
  }

  // The warps load side by side, and multiply in turn: each hands its sums to the next. The warp
  // with the last step keeps them, and the others keep zeros.
  GPUOPS_DEVICE void multiply_in_turn(float (&acc)[kTiles][4], bool is_first, bool is_last) {
    static_assert(Step::kParts == 1);
    __shared__ float4 handed[kTiles][kWarp];
    step_.put_in_order();
    if (!is_first) {
      bar_sync(1 + warp(), 2 * kWarp);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const float4 sums = handed[tile][lane()];
        memcpy(acc[tile], &sums, sizeof(sums));
      }
    }
    step_.multiply(columns_, 0, acc);
    if (is_last) return;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      handed[tile][lane()] = {acc[tile][0], acc[tile][1], acc[tile][2], acc[tile][3]};
      acc[tile][0] = acc[tile][1] = acc[tile][2] = acc[tile][3] = 0;
    }
    bar_arrive(1 + (warp() + 1) % Step::kWarps, 2 * kWarp);
  }

  const typename Step::Columns columns_;
  const int end_k_, lead_, last_k_;
  Step step_;
};

}  // namespace gpuops::kernels::sm80
