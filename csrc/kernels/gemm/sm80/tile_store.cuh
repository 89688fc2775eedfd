// Takes a warp's accumulators through the epilogue, a fragment at a time, and writes them.
#pragma once

#include "kernels/gemm/sm80/main_loop.cuh"

namespace gpuops::kernels::sm80 {

// Where a warp's part of a tile goes. If gated, its columns count the activation's result.
struct Output {
  Matrix c, bias;
  FragmentPlace place;
  bool holds_accumulators;
};

// Only the step that names accumulators is unrolled over fragments.
template <class Tile, class Take, class Finish>
GPUOPS_DEVICE void for_each_fragment(const Accumulators<Tile>& acc, FragmentPlace place, Take take,
                                     Finish finish) {
#pragma unroll 1
  for (int i = 0; i < Tile::kFragments && place.row < place.end_row;
       ++i, place.row += kFragmentRows) {
    __syncwarp();
#pragma unroll
    for (int j = 0; j < Tile::kFragments; ++j) {
      if (i == j) take(acc[j]);
    }
    __syncwarp();
    finish(place, i + 1 == Tile::kFragments);
  }
}

// For any strides, any bias and either dtype. Lanes lie along a row.
template <class T>
GPUOPS_DEVICE void store_values(StagedFragment fragment, const FragmentPlace& place,
                                const Output& to) {
  // Rows of accumulators are padded to pairs, and partial sums, which have no bias, are read that
  // way.
  const int end_column =
      place.end_column + (to.holds_accumulators && !to.bias.data ? place.end_column % 2 : 0);
#pragma unroll 4
  for (int i = 0; i < kFragmentPerLane; ++i) {
    const int own_row = i / 2, own_column = i % 2 * kWarp + lane();
    const int row = place.row + own_row, column = place.column + own_column;
    if (row >= place.end_row || column >= end_column) continue;
    float sum[] = {*fragment.at<float>(own_row, own_column)};
    apply_epilogue(sum, to.bias.data, [&](int) {
      return *to.bias.at<T>(row, column);
    }).template store<T>(0, to.c, to.holds_accumulators, row, column);
  }
}

// For aligned rows that share their bias. The two sides of a fragment are gates and their values,
// or else neighbours. Results are rounded before they pass through shared memory.
template <class T>
class VectorStore {
  static constexpr int kSide = kFragmentColumns / 2, kPerSide = kFragmentPerLane / 2;

 public:
  static GPUOPS_DEVICE bool takes(const Output& to) {
    return !to.holds_accumulators && to.c.column_stride == 1 && to.bias.row_stride == 0 &&
           (address_of(to.c.data) | 2 * (to.c.row_stride | to.place.end_column)) % kWidestWord == 0;
  }

  GPUOPS_DEVICE VectorStore(const Output& to, const Fusion& fusion, char* buffer)
      : to_(to), fusion_(fusion), buffer_(buffer) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int own = i / 2 * 8 + lane() % 4 * 2 + i % 2;
      bias_[i] = to.bias.data && exists(own) ? *to.bias.at<T>(0, column_of(own)) : T{};
    }
  }

  GPUOPS_DEVICE void finish(float (&sums)[kFragmentPerLane], const FragmentPlace& place) const {
    const Activation activation = fusion_.activation;
    const Results<float> results =
        apply_epilogue(sums, to_.bias.data, [&](int i) { return bias_[i / 4 * 2 + i % 2]; });
    if (fusion_.preactivation)
      store(results, {fusion_.preactivation, int64_t{place.end_column} * activation.halves(), 1}, 2,
            place);
    const Results<float> second(sums + kPerSide);
    results.activate<kPerSide>(activation, second);
    if (!activation.is_gated) second.activate<kPerSide>({activation.function}, second);
    store(results, to_.c, activation.is_gated ? 1 : 2, place);
  }

 private:
  // In the pre-activation, of a column of the fragment.
  GPUOPS_DEVICE int column_of(int own) const {
    return to_.place.column +
           (fusion_.activation.is_gated ? own % kSide + own / kSide * to_.place.end_column : own);
  }

  GPUOPS_DEVICE bool exists(int own) const {
    return to_.place.column + (fusion_.activation.is_gated ? own % kSide : own) <
           to_.place.end_column;
  }

  // Eight lanes write a row.
  GPUOPS_DEVICE void store(Results<float> results, const Matrix& tensor, int sides,
                           const FragmentPlace& place) const {
    using Layout = StageLayout<kFragmentColumns, false>;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kFragmentPerLane; i += 2) {
      *reinterpret_cast<uint32_t*>(buffer_ + Layout::place(lane() / 4 + i / 2 % 2 * 8, i / 4) +
                                   lane() % 4 * 4) = results.pair<T>(i);
    }
    __syncwarp();
    const int own = lane() % 8 * 8,
              rows = own < sides * kSide && exists(own) ? place.end_row - place.row : 0;
    T* const first =
        reinterpret_cast<T*>(tensor.data) + place.row * tensor.row_stride + column_of(own);
#pragma unroll
    for (int row = lane() / 8, round = 0; round < kFragmentRows / 4; ++round, row += 4) {
      const Word16 vector =
          *reinterpret_cast<const Word16*>(buffer_ + Layout::place(row, lane() % 8));
      if (row < rows) store_once(first + row * tensor.row_stride, vector);
    }
  }

  const Output& to_;
  const Fusion& fusion_;
  char* const buffer_;
  T bias_[16];
};

template <class Tile>
GPUOPS_DEVICE void store_tile(const Accumulators<Tile>& acc, char* shared, const Output& to,
                              const Fusion& fusion) {
  using T = typename Tile::Half;
  if (to.place.column >= to.place.end_column) return;
  const StagedFragment fragment{shared + threadIdx.x / kWarp * kFragmentBytes};
  const auto stage = [&](const float* sums) { fragment.stage(sums); };
  if (Tile::kHasBackward && fusion.is_backward()) {
    GradientFragment<T> gradient;
    gradient.load(fusion, to.place);
    for_each_fragment<Tile>(acc, to.place, stage, [&](FragmentPlace place, bool is_last) {
      gradient.finish(fragment, fusion, place);
      place.row += kFragmentRows;
      if (!is_last) gradient.load(fusion, place);
    });
  } else if (!fusion.activation.is_none() || VectorStore<T>::takes(to)) {
    const VectorStore<T> store(to, fusion, fragment.buffer);
    float own[kFragmentPerLane];
    const auto copy = [&](const float* sums) {
#pragma unroll
      for (int i = 0; i < kFragmentPerLane; ++i) own[i] = sums[i];
    };
    for_each_fragment<Tile>(acc, to.place, copy,
                            [&](const FragmentPlace& place, bool) { store.finish(own, place); });
  } else {
    for_each_fragment<Tile>(acc, to.place, stage, [&](const FragmentPlace& place, bool) {
      store_values<T>(fragment, place, to);
    });
  }
}

}  // namespace gpuops::kernels::sm80
