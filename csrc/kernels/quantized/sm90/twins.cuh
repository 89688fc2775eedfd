// A thread's accumulators cover two rows of a weight, which are two columns of the product: a gate
// and its value, or else neighbours. So any activation finds both in one thread. A tile has the
// first of such twins in the first half of its rows, and the second ones in the other.
#pragma once

#include "kernels/gemm/sm90/persistent.cuh"

namespace gpuops::kernels::sm90 {

struct Twins {
  int32_t count, step, gap;

  static Twins of(int64_t n, const Activation& activation) {
    const auto count = static_cast<int32_t>(n / 2);
    return activation.is_gated && !activation.alternates() ? Twins{count, 1, count}
                                                           : Twins{count, 2, 1};
  }

  // Past the end it takes the last again, whose sums are not stored.
  GPUOPS_DEVICE int column(int twin, int which) const {
    return smaller(twin, count - 1) * step + which * gap;
  }

  // A consumer thread's, in the tile.
  static GPUOPS_DEVICE int own() { return (threadIdx.x - kWarpGroup) / 4; }
};

// Writes straight from registers: eight lanes fill a sector of one token's row. In an OutputTile,
// rows count twins, and columns count tokens.
template <class Tile>
class TwinStore {
  using T = typename Tile::Result;
  static constexpr int kUnit = token_unit(Tile::kColumns);

 public:
  template <class Job>
  GPUOPS_DEVICE TwinStore(const Job& job, char*, int) : fusion_(job.fusion), twins_(job.twins) {}

  GPUOPS_DEVICE void prepare(const OutputTile& to) {
    if (!to.bias.data) return;
#pragma unroll
    for (int i = 0; i < 2; ++i)
      bias_[i] = *to.bias.at<T>(0, twins_.column(to.row + Twins::own(), i));
  }

  GPUOPS_DEVICE void finish(Accumulators<Tile>& acc, const OutputTile& to) const {
    float* const sums = acc[0].at;
    const int twin = to.row + Twins::own();
    if (twin < to.end_row) {
      if (to.bias.data)
        for_each_token(
            to, [&](int i, int) { sums[i] += widen(bias_[0]), sums[i + 2] += widen(bias_[1]); });
      if (to.holds_accumulators) {
        store(to, to.c.at<float>(0, 2 * twin), to.c.row_stride,
              [&](int i) { return make_float2(sums[i], sums[i + 2]); });
      } else {
        if (fusion_.preactivation)
          store_both(sums, to, {fusion_.preactivation, 2 * twins_.count, 1});
        activate(sums, to);
        fusion_.activation.is_gated ? store_one(sums, to, to.c, twin) : store_both(sums, to, to.c);
      }
    }
    __syncwarp();
  }

  GPUOPS_DEVICE void drain() const {}

 private:
  // Calls visit(i, token) for a thread's tokens, counted from its first. Their twins' sums are at i
  // and i + 2.
  template <class Visit>
  static GPUOPS_DEVICE void for_each_token(const OutputTile& to, Visit visit) {
#pragma unroll
    for (int first = 0; first < Tile::kColumns; first += kUnit) {
      if (to.column + first >= to.end_column) break;
#pragma unroll
      for (int token = first; token < first + kUnit; token += 8)
        visit(token / 2, token), visit(token / 2 + 1, token + 1);
    }
  }

  GPUOPS_DEVICE void activate(float* sums, const OutputTile& to) const {
    using Math = DeviceMath<float>;
    if (fusion_.activation.is_none()) return;
    with_any_function(fusion_.activation.function, [&](auto tag) {
      constexpr ActivationFunction kFunction = decltype(tag)::kFunction;
      if (fusion_.activation.is_gated) {
        const Activation known{kFunction, true, fusion_.activation.limit};
        for_each_token(to, [&](int i, int) {
          sums[i] = any_derivatives<Math>(known, 0.0f, sums[i], sums[i + 2]).result;
        });
        return;
      }
      for_each_token(to, [&](int i, int) {
        sums[i] = activated<kFunction, Math>(sums[i]);
        sums[i + 2] = activated<kFunction, Math>(sums[i + 2]);
      });
    });
  }

  template <class Item, class ValueAt>
  static GPUOPS_DEVICE void store(const OutputTile& to, Item* column, int64_t pitch,
                                  ValueAt value_at) {
    const int first = to.column + lane() % 4 * 2;
    column += first * pitch;
    for_each_token(to, [&](int i, int token) {
      if (token < to.end_column - first)
        *reinterpret_cast<decltype(value_at(i))*>(column + token * pitch) = value_at(i);
    });
  }

  static GPUOPS_DEVICE void store_one(const float* sums, const OutputTile& to, const Matrix& matrix,
                                      int column) {
    store(to, matrix.at<T>(0, column), matrix.row_stride,
          [&](int i) { return narrow<T>(sums[i]); });
  }

  GPUOPS_DEVICE void store_both(const float* sums, const OutputTile& to,
                                const Matrix& matrix) const {
    const int twin = to.row + Twins::own();
    if (twins_.step == 2 && matrix.column_stride == 1 &&
        (address_of(matrix.data) | 2 * matrix.row_stride) % 4 == 0) {
      return store(to, matrix.at<T>(0, 2 * twin), matrix.row_stride,
                   [&](int i) { return narrow_pair<T>(sums[i], sums[i + 2]); });
    }
    store_one(sums, to, matrix, twins_.column(twin, 0));
    store_one(sums + 2, to, matrix, twins_.column(twin, 1));
  }

  const Fusion& fusion_;
  const Twins& twins_;
  T bias_[2];
};

}  // namespace gpuops::kernels::sm90
