// A loss's three products: matmul's tiles, but for those of the tokens that do not count.
#include <cfloat>

#include "kernels/gemm/sm90/dense_job.cuh"
#include "plan/loss/loss_math.h"

namespace gpuops::kernels::sm90 {
namespace {

// For bfloat16, the compiler would take three instructions.
template <class T>
GPUOPS_DEVICE float2 widen_pair(uint32_t pair) {
  if constexpr (std::is_same_v<T, BFloat16>)
    return {bit_cast<float>(pair << 16), bit_cast<float>(pair & 0xffff0000)};
  const auto both = bit_cast<Pack<T, 2>>(pair);
  return {widen(both.at[0]), widen(both.at[1])};
}

// Also reduces each row of the tile to its totals. Logits that it stores are taken as rounded.
template <class Tile>
class LogitStore : public TileStore<Tile> {
  using Base = TileStore<Tile>;
  using T = typename Tile::Result;
  using Base::column_of, Base::row_of;
  static constexpr int kCount = Tile::kColumns / 2;

 public:
  static constexpr uint32_t kUse = kFusedUse;

  template <class Job>
  GPUOPS_DEVICE LogitStore(const Job& job, char* buffers, int consumer_warp)
      : Base(job, buffers, consumer_warp), loss_(job.product.loss) {}

  GPUOPS_DEVICE void prepare(const OutputTile& to) {
    Base::prepare(to);
#pragma unroll
    for (int half = 0; half < 2; ++half)
      targets_[half] = loss_.targets[smaller(row_of(to, 2 * half), to.end_row - 1)];
  }

  GPUOPS_DEVICE void finish(Accumulators<Tile>& acc, const OutputTile& to) {
    if (!Base::has_rows(to)) return;
    Base::add_bias(acc[0], to);
    if (loss_.has_exponentials) {
      const Math<false> math(loss_);
#pragma unroll
      for (float& each : acc[0].at) each = math.z_of(each);
    } else {
      if (to.map) Base::store_boxes(Results<float>(acc[0].at), to);
      loss_.softcap != 0 ? scale<true>(acc[0].at) : scale<false>(acc[0].at);
    }
    if (to.column + Tile::kColumns > to.end_column) {
      __syncwarp();  // or the compiler would select in every tile, to spare the branch
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        acc[0].at[i] = column_of(to, i) < to.end_column ? acc[0].at[i] : -INFINITY;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) store_totals(acc[0].at, half, to);
    if (loss_.has_exponentials && to.map) Base::store_boxes(Results<float>(acc[0].at), to);
  }

 private:
  template <bool IsCapped>
  using Math = CrossEntropyMath<DeviceMath<float>, float, IsCapped>;

  template <bool IsCapped>
  GPUOPS_DEVICE void scale(float* logits) const {
    const Math<IsCapped> math(loss_);
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const float2 rounded = widen_pair<T>(Results<float>(logits).pair<T>(i));
      logits[i] = math.z_of(rounded.x), logits[i + 1] = math.z_of(rounded.y);
    }
  }

  // Joins term(i) over one of a thread's two rows, in four chains, and then over the four lanes
  // that share the row.
  template <class Term, class Join>
  static GPUOPS_DEVICE float over_row(int half, Term term, Join join) {
    float chains[4];
#pragma unroll
    for (int j = 0; j < kCount / 2; ++j) {
      const float own = term(j / 2 * 4 + 2 * half + j % 2);
      chains[j % 4] = j < 4 ? own : join(chains[j % 4], own);
    }
    float all = join(join(chains[0], chains[1]), join(chains[2], chains[3]));
    all = join(all, __shfl_xor_sync(~0u, all, 1));
    return join(all, __shfl_xor_sync(~0u, all, 2));
  }

  // Leaves the exponentials in `z`.
  GPUOPS_DEVICE void store_totals(float* z, int half, const OutputTile& to) const {
    const auto sum = [half](auto term) {
      return over_row(half, term, [](float a, float b) { return a + b; });
    };
    const float most =
        over_row(half, [z](int i) { return z[i]; }, [](float a, float b) { return fmaxf(a, b); });
    // From -inf, a masked class would give NaN.
    LogitTotals totals{fmaxf(most, -FLT_MAX)};
    if (loss_.has_exponentials) {
      if (kLeastPlainZ <= most && most <= kMostPlainZ) totals.largest = 0;
      totals.sum = totals.largest != 0;
    } else if (loss_.smoothing != 0) {
      totals.sum = sum([&](int i) { return column_of(to, i) < to.end_column ? z[i] : 0; });
    }
    const int32_t target = targets_[half];
    if (__any_sync(~0u, uint32_t(target - to.column) < Tile::kColumns)) {
      totals.target_z = sum([&](int i) {
        const float own = column_of(to, i) == target ? z[i] : 0;
        if (column_of(to, i) == target && loss_.has_exponentials) z[i] = -INFINITY;
        return own;
      });
    }
    totals.exponentials =
        sum([&](int i) { return z[i] = Math<false>::exp(z[i] - totals.largest); });
    const int64_t row = row_of(to, 2 * half);
    if (lane() % 4 == 0 && row < to.end_row)
      loss_.totals[row * loss_.totals_pitch + to.column / Tile::kColumns] = totals;
  }

  const CrossEntropyJob& loss_;
  int32_t targets_[2];
};

// For both gradients. It finishes those that come from exponentials, and can add to float32 sums.
// L2 does that, and each sum gets one addition, so the order is fixed.
template <class Tile>
class HeadGradientStore : public TileStore<Tile> {
  using Base = TileStore<Tile>;
  using Base::column_of, Base::row_of;
  static constexpr int kCount = Tile::kColumns / 2;

 public:
  template <class Job>
  GPUOPS_DEVICE HeadGradientStore(const Job& job, char* buffers, int consumer_warp)
      : Base(job, buffers, consumer_warp), product_(job.product) {}

  GPUOPS_DEVICE void prepare(const OutputTile&) const {}

  GPUOPS_DEVICE void finish(Accumulators<Tile>& acc, OutputTile to) {
    float* const sums = acc[0].at;
    if (product_.loss.has_exponentials) {
#pragma unroll
      for (int first = 0; first < 4; first += 2) {
        if (row_of(to, first) >= to.end_row) continue;
        product_.class_ends ? finish_class(sums, first, to) : finish_token(sums, first, to);
      }
      __syncwarp();
    }
    to.bias.data = nullptr;
    if (!product_.adds()) return Base::finish(acc, to);
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const int row = row_of(to, i), column = column_of(to, i);
      if (row < to.end_row && column < to.end_column)
        add_in_l2(to.c.at<float>(row, 0) + column, sums[i], sums[i + 1]);
    }
  }

 private:
  // These two take the row that has sum `first`. Columns past the end take the last ones again.
  GPUOPS_DEVICE void finish_class(float* sums, int first, const OutputTile& to) const {
    const int row = row_of(to, first), end = product_.class_ends[row];
    if (end == (row > 0 ? product_.class_ends[row - 1] : 0)) return;
    const float* const terms = product_.class_terms + (end - 1) * product_.gemm.n;
#pragma unroll
    for (int i = first; i < kCount; i += 4) {
      const float2 pair =
          *reinterpret_cast<const float2*>(terms + smaller(column_of(to, i), to.end_column - 2));
      sums[i] += pair.x, sums[i + 1] += pair.y;
    }
  }

  GPUOPS_DEVICE void finish_token(float* sums, int first, const OutputTile& to) const {
    const CrossEntropyJob& loss = product_.loss;
    const int row = row_of(to, first);
    const float scale = loss.row_scales[row], factor = to.split ? 0 : loss.target_factors[row];
    const int64_t target = factor != 0 ? loss.targets[row] : 0;
#pragma unroll
    for (int j = 0; j < kCount / 2; ++j) {
      const int i = first + j / 2 * 4 + j % 2,
                column = smaller(column_of(to, i), to.end_column - 1);
      const auto* const weight =
          product_.gemm.matrix[kB].template at<typename Tile::Result>(target, column);
      sums[i] = sums[i] * scale + (factor != 0 ? factor * widen(*weight) : 0);
    }
  }

  const HeadProduct& product_;
};

template <class Tile, template <class> class Store>
struct HeadJob : DenseJob<Tile, Store> {
  using Base = DenseJob<Tile, Store>;
  static constexpr bool kKnowsItsTiles = false;
  static_assert(kLiveTokenUnit == kBlockK);

  HeadProduct product;

  GPUOPS_DEVICE uint32_t work_count() const {
    if (product.adds() && product.live.among(1) == 0) return 0;
    return live_rows() * Base::clusters_n.divisor * Base::splits.divisor;
  }

  GPUOPS_DEVICE typename Base::Work work(uint32_t i) const {
    auto found = Base::work(i, live_rows());
    if (product.kind == HeadProduct::kWeightGradient)
      found.steps = larger(ceil_div(product.live.among(Base::gemm.k), kBlockK), 1);
    return found;
  }

 private:
  // Of clusters.
  GPUOPS_DEVICE uint32_t live_rows() const {
    if (product.kind == HeadProduct::kWeightGradient) return Base::clusters_m;
    return ceil_div(uint32_t(product.live.among(Base::gemm.m)),
                    Tile::kRows * Base::sides[kB].turns);
  }
};

template <class Tile, template <class> class Store>
void launch_head(const DenseLaunch& launch, const HeadProduct& product) {
  const auto [dense, layout] = describe_dense<Tile, Store>(launch);
  HeadJob<Tile, Store> job{dense, product};
  // Tiles that overlapped would count twice.
  for (TileSide& side : job.sides) side.last_start = kInt32Bound - 1;
  if (product.kind == HeadProduct::kLogits) {
    GemmLaunch padded = launch.gemm;
    padded.n = round_up(padded.n, kPaddedRowUnit);
    job.c = padded.matrix[kC].data ? MappedResult::of(padded, kWarpRows) : MappedResult{};
  }
  launch_persistent<Tile>(job, layout, launch.plan.blocks, launch.plan.cluster(), launch.stream);
}

}  // namespace

void multiply_head(const DenseLaunch& launch, const HeadProduct& product) {
  with_type<Float16, BFloat16>(launch.gemm.dtypes[kA], [&](auto value) {
    using Wide = Tile<decltype(value), kWideTile>;
    (product.kind == HeadProduct::kLogits ? launch_head<Wide, LogitStore>
                                          : launch_head<Wide, HeadGradientStore>)(launch, product);
  });
}

}  // namespace gpuops::kernels::sm90
