// A few rows against quantised weights, which are read once and widened in registers.
#pragma once

#include "cpu/gemm/epilogue.h"
#include "cpu/quantized/stretches.h"

namespace gpuops::cpu {
namespace {

template <class F>
class PackedDots {
  // Weights' rows that are read side by side share each load of a.
  static constexpr int kStreams = kVectorBytes == 64 ? 4 : 2,
                       kMostRows = kVectorBytes == 64 ? 5 : 4;
  static constexpr int64_t kStretchBytes = kStretchValues * F::kBits / 8;

 public:
  // a is packed for every stretch, and its sums for every column, of the product.
  PackedDots(const Product& gemm, const PackedMatrices& packed, int64_t matrix)
      : packed_(packed),
        matrix_(matrix),
        stretches_(ceil_div(gemm.k, kStretchValues)),
        pitch_(stretches_ * kStretchValues + kFloatLanes),
        scale_count_(ceil_div(gemm.k, packed.block_columns)),
        scale_pitch_(round_up(scale_count_ + 2 * kFloatLanes, kFloatLanes)) {
    const int64_t floats =
        gemm.m * (pitch_ + gemm.n) + stretches_ * kFloatLanes + kStreams * scale_pitch_;
    a_ = reinterpret_cast<float*>(thread_scratch(floats * sizeof(float)));
    scales_ = a_ + gemm.m * pitch_;
    scale_places_ = reinterpret_cast<uint32_t*>(scales_ + kStreams * scale_pitch_);
    sums = scales_ + kStreams * scale_pitch_ + stretches_ * kFloatLanes;
    // Past the end of a row, a and the scales are zeros.
    std::memset(a_, 0, (gemm.m * pitch_ + kStreams * scale_pitch_) * sizeof(float));
    for (int64_t s = 0; s < stretches_; ++s) {
      for (int lane = 0; lane < kFloatLanes; ++lane)
        scale_places_[s * kFloatLanes + lane] =
            (s * kStretchValues + Stretch<F>::place_of(0, lane)) / packed.block_columns;
    }
  }

  template <class T>
  void pack_rows(const Product& gemm) {
    pack<T>(a_, pitch_, {gemm.a, gemm.a_picks}, {0, 0, gemm.m, gemm.k});
    for (int64_t r = 0; r < gemm.m; ++r) {
      for (float* to = a_ + r * pitch_; to < a_ + r * pitch_ + gemm.k; to += kStretchValues) {
        float in_order[kStretchValues];
        __builtin_memcpy(in_order, to, sizeof(in_order));
        int huge = 0;
        for (const float value : in_order) huge |= __builtin_fabsf(value) > 0x1p100f;
        has_huge_values_ |= huge;
        for (int i = 0; i < kStretchValues; ++i)
          to[i] = in_order[Stretch<F>::place_of(i / kFloatLanes, i % kFloatLanes)];
      }
    }
  }

  // Column 0 of the sums is row `first` of the weights.
  void add_all(int64_t rows, int64_t first, int64_t columns) const {
    const int64_t at_once = ceil_div(rows, ceil_div(rows, kMostRows));
    for (int64_t column = 0; column < columns; column += kStreams) {
      const char* values[kStreams];
      for (int s = 0; s < kStreams; ++s) {
        const int64_t row = first + smaller(column + s, columns - 1);
        values[s] = packed_.values_of(matrix_, row);
        widen_scales(scales_ + s * scale_pitch_, packed_, matrix_, row, 0, scale_count_);
      }
      for (int64_t r = 0; r < rows; r += at_once)
        add<kMostRows>(smaller(at_once, rows - r), a_ + r * pitch_, values,
                       sums + r * columns + column, columns, columns - column);
    }
  }

  float* sums;

 private:
  // One row scales its sums, which are fewer, unless they could overflow. More have no registers
  // for that.
  template <int Rows, bool ScalesSums = false>
  void add(int64_t rows, const float* a, const char* const (&values)[kStreams], float* to,
           int64_t pitch, int64_t columns_left) const {
    if constexpr (Rows > 1) {
      if (rows < Rows) return add<Rows - 1>(rows, a, values, to, pitch, columns_left);
    }
    if constexpr (Rows == 1 && !ScalesSums) {
      if (!has_huge_values_) return add<1, true>(rows, a, values, to, pitch, columns_left);
    }
    Floats dots[Rows][kStreams] = {};
    const auto add_stretch = [&](int64_t stretch,
                                 auto bytes_of_stream) __attribute__((always_inline)) {
      const uint32_t* const places = scale_places_ + stretch * kFloatLanes;
      Stretch<F> stored[kStreams];
      Floats scales[kStreams], unscaled[kStreams] = {};
#pragma GCC unroll 4
      for (int s = 0; s < kStreams; ++s) {
        stored[s].open(bytes_of_stream(s));
        scales[s] = stored[s].scales(scales_ + s * scale_pitch_, places);
      }
#pragma GCC unroll 8
      for (int step = 0; step < kSteps; ++step) {
#pragma GCC unroll 4
        for (int s = 0; s < kStreams; ++s) {
          const Floats from_b =
              ScalesSums ? stored[s].widen(step) : stored[s].widen(step) * scales[s];
#pragma GCC unroll 8
          for (int r = 0; r < Rows; ++r) {
            (ScalesSums ? unscaled[s] : dots[r][s]) +=
                from_b * load(a + r * pitch_ + stretch * kStretchValues + step * kFloatLanes);
          }
        }
      }
#pragma GCC unroll 4
      for (int s = 0; s < kStreams * ScalesSums; ++s) dots[0][s] += unscaled[s] * scales[s];
    };
    const int64_t row_bytes = packed_.columns * F::kBits / 8, whole = row_bytes / kStretchBytes;
    // Rows are too short for the hardware's prefetcher, so the next ones are asked for.
    const int64_t ahead = kStreams * packed_.value_strides[1];
    for (int64_t stretch = 0; stretch < whole; ++stretch) {
      for (int s = 0; s < kStreams; ++s) {
        for (int line = 0; line < kStretchBytes; line += kCacheLine)
          __builtin_prefetch(values[s] + ahead + stretch * kStretchBytes + line);
      }
      add_stretch(stretch, [&](int s) { return values[s] + stretch * kStretchBytes; });
    }
    if (whole < stretches_) {
      char rest[kStreams][kStretchBytes] = {};
      for (int s = 0; s < kStreams; ++s)
        __builtin_memcpy(rest[s], values[s] + whole * kStretchBytes, row_bytes % kStretchBytes);
      add_stretch(whole, [&](int s) { return +rest[s]; });
    }
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
      for (int s = 0; s < kStreams; ++s) {
        if (s < columns_left)
          to[r * pitch + s] += Stretch<F>::kUnit * sum_of_lanes<float, kVectorBytes>(dots[r][s]);
      }
    }
  }

  const PackedMatrices packed_;
  const int64_t matrix_, stretches_, pitch_, scale_count_, scale_pitch_;
  bool has_huge_values_ = false;
  float *a_, *scales_;
  uint32_t* scale_places_;  // for each lane of each stretch
};

// The product's columns are the matrix's rows from `first` on. It is not in float64.
void multiply_packed_rows(const Product& gemm, const PackedMatrices& packed, int64_t matrix,
                          int64_t first) {
  with_format(packed.format, [&](auto format) {
    PackedDots<decltype(format)> dots(gemm, packed, matrix);
    const Window all{0, 0, gemm.m, gemm.n};
    with_type<Float16, BFloat16, float>(gemm.dtypes[kA], [&](auto value) {
      using T = decltype(value);
      dots.template pack_rows<T>(gemm);
      start_sums<T>(dots.sums, gemm.n, gemm, all);
      dots.add_all(gemm.m, first, gemm.n);
      finish_sums<T>(dots.sums, gemm.n, gemm, all);
    });
  });
}

}  // namespace
}  // namespace gpuops::cpu
