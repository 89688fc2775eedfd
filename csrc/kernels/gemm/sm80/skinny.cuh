// A block of a skinny product takes a strip of one weight's columns, and its warps share out K. To
// be invariant they sum it in order, which gives the bits that the grouped kernels give.
#pragma once

#include "kernels/gemm/epilogue.cuh"
#include "kernels/gemm/sm80/skinny_steps.cuh"
#include "plan/chip.h"

namespace gpuops::kernels::sm80 {

// The threads of each of so many blocks. Fewer warps each do more for what their start and their
// end cost, but there must be enough to fill the chip once.
template <class Step>
int skinny_threads(int64_t blocks, int64_t k, const Chip& chip) {
  int warps = Step::kWarps;
  const int64_t room = int64_t{chip.sm_count} * Step::kWarps * Step::kBlocksAtOnce;
  while (warps > Step::kFewestWarps &&
         (blocks * warps > room || warps * Step::kStepK * Step::kDepth > k))
    warps /= 2;
  return warps * kWarp;
}

template <class T, class Step, bool InOrder = false>
class StripProduct {
  static constexpr int kTiles = Step::kWeightTiles * Step::kRowTiles;

 public:
  static constexpr int kRows = Step::kRowTiles * kSkinnyTileRows;

  // `leading_step` is how much of the end of K an invariant product sums first.
  GPUOPS_DEVICE StripProduct(const typename Step::Weights& weights, int64_t matrix,
                             const Strip& strip, int k, int leading_step = 0)
      : columns_(weights, matrix, strip),
        end_k_(k),
        lead_(InOrder ? round_up(leading_step, Step::kStepK) : 0),
        last_k_(lead_ ? (k - 1) / leading_step * leading_step : k) {}

  // Comes before each multiply(). It reads no row, so it may come before the rows are written.
  GPUOPS_DEVICE void start() {
#pragma unroll
    for (int i = 0; i < Step::kDepth; ++i) load_weights(steps_[i], first_k() + i * round_k());
  }

  // row_at(i) gives each of kRows rows, or null for zeros. The whole block must call it.
  template <class RowAt>
  GPUOPS_DEVICE void multiply(RowAt row_at) {
    const T* rows[Step::kRowTiles];
#pragma unroll
    for (int i = 0; i < Step::kRowTiles; ++i) rows[i] = row_at(i * kSkinnyTileRows + lane() / 4);
    const auto load_rows = [&](Step& step, int k) { step.load_rows(rows, start_of(k), end_of(k)); };
#pragma unroll
    for (int i = 0; i < Step::kDepth; ++i) load_rows(steps_[i], first_k() + i * round_k());

    float acc[kTiles][4] = {};
    const int end = lead_ + last_k_;
#pragma unroll 1
    for (int first = first_k(); first < end; first += Step::kDepth * round_k()) {
#pragma unroll
      for (int i = 0; i < Step::kDepth; ++i) {
        const int k = first + i * round_k(), next = k + Step::kDepth * round_k();
        if (k >= end) break;
        if constexpr (InOrder) {
          multiply_in_turn(steps_[i], acc, k == 0, k + Step::kStepK >= end);
        } else {
          steps_[i].multiply(columns_, acc);
        }
        if (next < end) load_weights(steps_[i], next), load_rows(steps_[i], next);
      }
    }
#pragma unroll
    for (int i = 0; i < kTiles * 4; ++i) {
      const int row = i / 4 / Step::kWeightTiles * kSkinnyTileRows + lane() % 4 * 2 + i % 2;
      partials()[warp()][row][Step::column_of(i / 4 % Step::kWeightTiles, i % 4)] =
          acc[i / 4][i % 4];
    }
    __syncthreads();
  }

  // After multiply(), and until a barrier lets the next one begin. `place` is in the strip.
  static GPUOPS_DEVICE float sum(int row, int place) {
    float total = 0;
#pragma unroll
    for (int w = 0; w < warps(); ++w) total += partials()[w][row][place];
    return total;
  }

 private:
  using Partials = float[Step::kWarps][kRows][2 * Step::kSide + 4];

  static GPUOPS_DEVICE Partials& partials() {
    __shared__ Partials shared;
    return shared;
  }

  static GPUOPS_DEVICE int warp() { return threadIdx.x / kWarp; }
  static GPUOPS_DEVICE int warps() {
    return Step::kFewestWarps == Step::kWarps ? Step::kWarps : blockDim.x / kWarp;
  }
  static GPUOPS_DEVICE int round_k() { return warps() * Step::kStepK; }
  static GPUOPS_DEVICE int first_k() { return warp() * Step::kStepK; }

  // The end of K, if it is summed first, takes up the first `lead_` of k.
  GPUOPS_DEVICE int start_of(int k) const { return InOrder && k < lead_ ? last_k_ + k : k - lead_; }
  GPUOPS_DEVICE int end_of(int k) const { return InOrder && k < lead_ ? end_k_ : last_k_; }

  GPUOPS_DEVICE void load_weights(Step& step, int k) const {
    step.load(columns_, start_of(k), end_of(k));
  }

  // The warps load side by side, and multiply in turn: each hands its sums to the next. The warp
  // with the last step keeps them, and the others keep zeros.
  GPUOPS_DEVICE void multiply_in_turn(Step& step, float (&acc)[kTiles][4], bool is_first,
                                      bool is_last) const {
    __shared__ float4 handed[kTiles][kWarp];
    step.put_in_order();
    if (!is_first) {
      bar_sync(1 + warp(), 2 * kWarp);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const float4 sums = handed[tile][lane()];
        memcpy(acc[tile], &sums, sizeof(sums));
      }
    }
    step.multiply(columns_, acc);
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
  Step steps_[Step::kDepth];
};

}  // namespace gpuops::kernels::sm80
