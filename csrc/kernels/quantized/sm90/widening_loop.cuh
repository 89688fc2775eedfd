// A consumer's sums over K for a quantised weight. It widens its codes from shared memory into the
// registers of wgmma, in the order of K, so the sums have the bits of the expanded product.
#pragma once

#include "kernels/quantized/sm80/pairs.cuh"
#include "kernels/quantized/sm90/twins.cuh"

namespace gpuops::kernels::sm90 {

using sm80::PackedWeights;

// Tokens move a step at a time. Weights have stages of their own, 128 bytes of each row.
template <class Tile>
struct PackedPipeline : Pipeline<Tile> {
  Pipeline<Tile> weights;

  GPUOPS_DEVICE void set_up(uint32_t producer_arrivals) const {
    Pipeline<Tile>::set_up(producer_arrivals);
    weights.set_up(producer_arrivals);
  }
};

// A quarter of a turn has one scale.
static_assert(kTurnK == 4 * kScaleUnit);

// Four neighbouring lanes share their twins. Each loads one of a turn's scales, a turn ahead.
template <class Codec>
class ScaleStream {
  static constexpr bool kHasOnePerTurn = Codec::kBits == 8;
  static_assert(kFp8Block == kTurnK);

 public:
  GPUOPS_DEVICE ScaleStream(const PackedWeights& weights, const char* first, const char* second,
                            uint32_t k)
      : weights_(weights),
        rows_{opaque(first), opaque(second)},
        k_(kHasOnePerTurn ? k : k + lane() % 4 * kScaleUnit) {
    load();
  }

  GPUOPS_DEVICE void start_turn() {
    // Past the end, the tokens are zeros, and a scale must be finite.
    const bool exists = k_ < uint32_t(weights_.packed.columns);
#pragma unroll
    for (int i = 0; i < 2; ++i)
      held_[i] = exists ? Codec::factor_of(weights_.packed, coming_[i]) : 0;
    k_ += kTurnK;
    load();
  }

  GPUOPS_DEVICE uint32_t factor(int quarter, int twin) const {
    return kHasOnePerTurn ? held_[twin] : __shfl_sync(~0u, held_[twin], quarter, 4);
  }

 private:
  // A condition here would make the compiler copy the result, and so wait for it.
  GPUOPS_DEVICE void load() {
    const uint32_t offset =
        weights_.scale_offset(smaller(k_, uint32_t(weights_.packed.columns) - 1));
#pragma unroll
    for (int i = 0; i < 2; ++i)
      coming_[i] = load_scale(Codec::scale_type(weights_.packed), rows_[i] + offset);
  }

  const PackedWeights& weights_;
  const char* const rows_[2];
  uint32_t k_, coming_[2], held_[2];
};

// A thread's codes, a quarter of a turn at a time.
template <class Tile, class Codec>
class CodeStream {
  static constexpr int kPairBytes = Codec::kBits / 4, kTurnBytes = kTurnK * Codec::kBits / 8;
  static constexpr int kTurnsPerStage = 128 / kTurnBytes;

 public:
  using Pairs = uint32_t[2][4];  // the a of two instructions

  GPUOPS_DEVICE CodeStream(Pipeline<Tile>& pipeline, const ScaleStream<Codec>& scales)
      : pipeline_(pipeline), scales_(scales) {}

  // Turns come in order, from 0. One past the last gives codes that mean nothing.
  GPUOPS_DEVICE void start_turn(int turn, int turns) {
    if (turn % kTurnsPerStage == 0 || turn == turns) {
      if (turn > 0) pipeline_.release(stage_.number);
      if (turn < turns) stage_ = pipeline_.wait_to_read();
    }
    row_ = (stage_.a + own_) ^ (turn % kTurnsPerStage * kTurnBytes);
    scales_.start_turn();
  }

  GPUOPS_DEVICE void load(int quarter) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int byte = (4 * quarter + i / 2) * 4 * kPairBytes, twin = i % 2 * Tile::kRows / 2 * 128;
      codes_[i] = load_shared<kPairBytes>((row_ ^ (byte & ~15)) + byte % 16 + twin);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) factors_[i] = scales_.factor(quarter, i);
  }

  // What load() gave.
  GPUOPS_DEVICE void widen(Pairs& pairs) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      pairs[i / 4][i % 4] = Codec::widen_pair(codes_[i], factors_[i % 2]);
      asm volatile("" : "+r"(pairs[i / 4][i % 4])::"memory");
    }
  }

 private:
  Pipeline<Tile>& pipeline_;
  ScaleStream<Codec> scales_;
  const uint32_t own_ = swizzled(Twins::own(), 0) + lane() % 4 * kPairBytes;
  typename Pipeline<Tile>::Stage stage_{};
  uint32_t row_, codes_[8], factors_[2];
};

// While a quarter is multiplied, the next is widened and the one after it is loaded. ptxas would
// serialise the products if one were in flight where the loop turns. `turns` is at least 1, and
// `codes` has loaded the first quarter.
template <int Columns, class Tile, class Codec>
GPUOPS_DEVICE void multiply_widening(Accumulator<Tile::kColumns>& acc, Pipeline<Tile>& pipeline,
                                     CodeStream<Tile, Codec>& codes, int turns) {
#pragma unroll
  for (int i = 0; i < Columns / 2; ++i) acc.at[i] = 0;
  acc.template pin<Columns>();
  typename CodeStream<Tile, Codec>::Pairs pairs[2];
  codes.widen(pairs[0]), codes.load(1);
  int turn = 0;
#pragma unroll 1
  do {
    typename Pipeline<Tile>::Stage tokens[2];
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      if (quarter % 2 == 0) tokens[quarter / 2] = pipeline.wait_to_read();
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 2; ++i)
        wgmma<typename Tile::Half, Columns>(
            acc.at, pairs[quarter % 2][i],
            smem_descriptor<true>(tokens[quarter / 2].b, quarter % 2 * 2 + i));
      wgmma_commit();
      if (quarter > 0) wgmma_wait<1>();
      if (quarter == 2) pipeline.release(tokens[0].number);
      codes.widen(pairs[(quarter + 1) % 2]);
      if (quarter == 2) codes.start_turn(++turn, turns);
      codes.load((quarter + 2) % 4);
    }
    wgmma_wait<0>();
    pipeline.release(tokens[1].number);
  } while (turn < turns);
  acc.template pin<Columns>();
}

}  // namespace gpuops::kernels::sm90
