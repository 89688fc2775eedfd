// A sub-warp expands a segment of one row. A thread takes eight values at a time, or one
// where rows are ragged or misaligned.
#include "kernels/common/pdl.h"
#include "kernels/gemm/epilogue.cuh"
#include "kernels/launch.h"
#include "kernels/quantized/formats.cuh"

namespace gpuops::kernels {
namespace {

constexpr int kExpandThreads = 256, kExpandedValues = 8;
// So many turns hide the divisions that find a segment.
constexpr int kSegmentThreads = 32, kSegmentTurns = 8;

template <class T, Format F, int Count>
__global__ void __launch_bounds__(kExpandThreads)
    dequantize_kernel(const __grid_constant__ DequantizeJob job, int64_t segments,
                      const FastDivider units_per_scale) {
  constexpr int kTurn = kSegmentThreads * Count;
  const PackedMatrices& packed = job.packed;
  const PackedWindow& window = job.window;
  const auto [line, segment] =
      divide((int64_t{blockIdx.x} * kExpandThreads + threadIdx.x) / kSegmentThreads, segments);
  const auto [matrix, row] = divide(line, window.rows);
  const char* const values = packed.values_of(window.first_matrix + matrix, window.row + row);
  const char* const scales = packed.scales_of(window.first_matrix + matrix, window.row + row);
  T* const result = reinterpret_cast<T*>(job.result) + line * window.columns;
  const int64_t start = segment * kSegmentTurns * kTurn;
  const int64_t end = smaller(start + kSegmentTurns * kTurn, window.columns);
  pdl_wait();
  if (matrix >= window.matrices) return;
  using Codes = std::conditional_t<Count == 1, uint8_t,
                                   std::conditional_t<kBitsOf<F> == 8, uint64_t, uint32_t>>;
  const int64_t first = start + threadIdx.x % kSegmentThreads * Count;
  Codes codes[kSegmentTurns] = {};
  uint32_t scale_bits[kSegmentTurns] = {};
#pragma unroll
  for (int turn = 0; turn < kSegmentTurns; ++turn) {
    if (first + turn * kTurn >= end) break;
    const uint64_t column = window.column + first + turn * kTurn;
    codes[turn] = *reinterpret_cast<const Codes*>(values + column * kBitsOf<F> / 8);
    scale_bits[turn] =
        load_scale(packed.scale_type,
                   scales + units_per_scale.divide(column / kScaleUnit) * packed.scale_strides[2]);
  }
#pragma unroll
  for (int turn = 0; turn < kSegmentTurns; ++turn) {
    const int64_t at = first + turn * kTurn;
    if (at >= end) break;
    const Codes own = codes[turn] >> (Count == 1 ? at * kBitsOf<F> % 8 : 0);
    const float scale = widen_scale(packed.scale_type, scale_bits[turn]);
    AccOf<T> products[Count];
#pragma unroll
    for (int i = 0; i < Count; ++i) products[i] = widen_code<F>(own >> i * kBitsOf<F>) * scale;
    constexpr int kPerWord = smaller(Count, kWidestWord / sizeof(T));
#pragma unroll
    for (int i = 0; i < Count; i += kPerWord)
      store_once(result + at + i, Results<AccOf<T>>(products + i).template pack<T, kPerWord>());
  }
}

template <class T, Format F>
void launch_dequantize(const DequantizeJob& job, Stream stream) {
  const PackedMatrices& packed = job.packed;
  const uint64_t places =
      address_of(packed.values) | packed.value_strides[0] | packed.value_strides[1];
  const bool is_aligned = job.window.columns % kExpandedValues == 0 && places % kBitsOf<F> == 0;
  const int64_t segments = ceil_div(
      job.window.columns, kSegmentTurns * kSegmentThreads * (is_aligned ? kExpandedValues : 1));
  const int64_t threads = job.window.matrices * job.window.rows * segments * kSegmentThreads;
  launch_pdl(is_aligned ? dequantize_kernel<T, F, kExpandedValues> : dequantize_kernel<T, F, 1>,
             ceil_div(threads, kExpandThreads), kExpandThreads, stream, job, segments,
             FastDivider::of(packed.block_columns / kScaleUnit));
}

}  // namespace

void dequantize(const DequantizeJob& job, Stream stream) {
  with_float_type(job.dtype, [&](auto value) {
    using T = decltype(value);
    (job.packed.format == Format::kFp8    ? launch_dequantize<T, Format::kFp8>
     : job.packed.format == Format::kInt4 ? launch_dequantize<T, Format::kInt4>
                                          : launch_dequantize<T, Format::kMxfp4>)(job, stream);
  });
}

}  // namespace gpuops::kernels
