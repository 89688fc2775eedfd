// A thread expands eight values of a row, or one where rows are ragged or misaligned.
#include "base/word.h"
#include "kernels/common/pdl.h"
#include "kernels/launch.h"
#include "kernels/quantized/formats.cuh"

namespace gpuops::kernels {
namespace {

constexpr int kExpandThreads = 256, kExpandedValues = 8;

template <class T, Format F, int Count>
__global__ void __launch_bounds__(kExpandThreads)
    dequantize_kernel(const __grid_constant__ DequantizeJob job) {
  const PackedMatrices& packed = job.packed;
  const int64_t thread = int64_t{blockIdx.x} * kExpandThreads + threadIdx.x;
  const auto [line, vector] = divide(thread, job.window.columns / Count);
  const auto [own_matrix, own_row] = divide(line, job.window.rows);
  const int64_t matrix = job.window.first_matrix + own_matrix, row = job.window.row + own_row;
  const int64_t column = job.window.column + vector * Count;
  pdl_wait();
  if (own_matrix >= job.window.matrices) return;
  using Codes = std::conditional_t<Count == 1, uint8_t,
                                   std::conditional_t<kBitsOf<F> == 8, uint64_t, uint32_t>>;
  const uint64_t codes =
      *reinterpret_cast<const Codes*>(packed.values_of(matrix, row) + column * kBitsOf<F> / 8) >>
      column * kBitsOf<F> % 8;
  const int64_t block = divide(column, packed.block_columns).quotient;
  const float scale = widen_scale(packed.scale_type,
                                  packed.scales_of(matrix, row) + block * packed.scale_strides[2]);
  constexpr int kPerWord = Count == 1 ? 1 : kWidestWord / sizeof(T);
#pragma unroll
  for (int first = 0; first < Count; first += kPerWord) {
    Pack<T, kPerWord> values;
#pragma unroll
    for (int i = 0; i < kPerWord; ++i)
      values.at[i] = narrow<T>(AccOf<T>(widen_code<F>(codes >> (first + i) * kBitsOf<F>) * scale));
    *reinterpret_cast<Pack<T, kPerWord>*>(job.result + (thread * Count + first) * sizeof(T)) =
        values;
  }
}

template <class T, Format F>
void launch_dequantize(const DequantizeJob& job, Stream stream) {
  const PackedMatrices& packed = job.packed;
  const uint64_t places =
      address_of(packed.values) | packed.value_strides[0] | packed.value_strides[1];
  const bool is_aligned = job.window.columns % kExpandedValues == 0 && places % kBitsOf<F> == 0;
  const int64_t values = job.window.matrices * job.window.rows * job.window.columns;
  launch_pdl(is_aligned ? dequantize_kernel<T, F, kExpandedValues> : dequantize_kernel<T, F, 1>,
             ceil_div(values / (is_aligned ? kExpandedValues : 1), kExpandThreads), kExpandThreads,
             stream, job);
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
