// GEMV: a few rows against a K-major b, on SIMT cores. The product is bound by
// reading b, or by latency, and this kernel has no pipeline to set up.
#include "base/word.h"
#include "kernels/gemm/epilogue.cuh"
#include "kernels/gemm/sm90/launch.h"
#include "kernels/gemm/sm90/ptx.cuh"
#include "plan/gemm/sm90_choice.h"

namespace gpuops::kernels::sm90 {
namespace {

// A block takes two columns, so each value of a that it loads serves two products.
constexpr int kColumns = 2;
constexpr int kMaxWarps = 16;

// Vectors along K that a thread has in flight, for each row and column.
template <int Rows>
constexpr int kBatch = Rows <= 1   ? 4
                       : Rows <= 4 ? 2
                                   : 1;

template <class T, int Rows>
__global__ void __launch_bounds__(kMaxWarps* kWarp)
    gemv_kernel(const __grid_constant__ GemmLaunch gemm, FastDivider column_groups,
                FastDivider batch_inner) {
  constexpr int kCount = kWidestWord / sizeof(T);
  __shared__ float warp_sums[kMaxWarps][Rows * kColumns];
  const uint32_t entry = column_groups.divide(blockIdx.x), outer = batch_inner.divide(entry);
  const uint32_t inner = entry - outer * batch_inner.divisor;
  const int64_t column = int64_t{blockIdx.x - entry * column_groups.divisor} * kColumns;
  const Matrix a = gemm.operand<T>(kA, inner, outer), b = gemm.operand<T>(kB, inner, outer);

  // Lines past the end repeat the last one, and their sums are dropped.
  const Word16* lines[kColumns + Rows];
#pragma unroll
  for (int l = 0; l < kColumns + Rows; ++l) {
    lines[l] = reinterpret_cast<const Word16*>(l < kColumns
                                                   ? b.at<T>(0, smaller(column + l, gemm.n - 1))
                                                   : a.at<T>(smaller(l - kColumns, gemm.m - 1), 0));
  }
  const uint32_t vectors = gemm.k / kCount;
  pdl_wait();

  float acc[Rows * kColumns] = {};
  for (uint32_t first = threadIdx.x; first < vectors; first += kBatch<Rows> * blockDim.x) {
    Word16 held[kBatch<Rows>][kColumns + Rows] = {};
#pragma unroll
    for (int i = 0; i < kBatch<Rows>; ++i) {
#pragma unroll
      for (int l = 0; l < kColumns + Rows; ++l) {
        if (first + i * blockDim.x < vectors) held[i][l] = lines[l][first + i * blockDim.x];
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch<Rows>; ++i) {
#pragma unroll
      for (int s = 0; s < Rows * kColumns; ++s) {
        const auto from_a = bit_cast<Pack<T, kCount>>(held[i][kColumns + s / kColumns]);
        const auto from_b = bit_cast<Pack<T, kCount>>(held[i][s % kColumns]);
#pragma unroll
        for (int v = 0; v < kCount; ++v) acc[s] += widen(from_a.at[v]) * widen(from_b.at[v]);
      }
    }
  }

#pragma unroll
  for (int s = 0; s < Rows * kColumns; ++s) {
#pragma unroll
    for (int gap = kWarp / 2; gap > 0; gap /= 2) acc[s] += __shfl_xor_sync(~0u, acc[s], gap);
    if (lane() == 0) warp_sums[threadIdx.x / kWarp][s] = acc[s];
  }
  __syncthreads();
  const int64_t own_row = threadIdx.x / kColumns, own_column = column + threadIdx.x % kColumns;
  if (own_row >= gemm.m || own_column >= gemm.n) return;
  const Matrix bias = gemm.operand<T>(kBias, inner, outer);
  float total[1] = {};
  for (uint32_t warp = 0; warp < blockDim.x / kWarp; ++warp)
    total[0] += warp_sums[warp][threadIdx.x];
  const auto bias_at = [&](int) { return *bias.at<T>(own_row, own_column); };
  apply_epilogue(total, bias.data, bias_at)
      .template store<T>(0, gemm.operand<T>(kC, inner, outer), gemm.has_accumulator_result(),
                         own_row, own_column);
}

template <class T, int Rows = kMaxGemvRows>
void launch_gemv(const GemmLaunch& gemm, const Chip& chip, Stream stream) {
  if constexpr (Rows > 1) {
    if (gemm.m <= Rows / 2) return launch_gemv<T, Rows / 2>(gemm, chip, stream);
  }
  // One pass over K while blocks are few. With many, fewer warps spend less on the final sum.
  constexpr int64_t kResidentWarpsPerSm = 31;
  const int64_t groups = ceil_div(gemm.n, kColumns), blocks = groups * gemm.batch();
  const int64_t for_one_pass = ceil_div(gemm.k * sizeof(T), kWidestWord * kWarp * kBatch<Rows>);
  const int64_t warps = std::min(
      {for_one_pass, ceil_div(kResidentWarpsPerSm * chip.sm_count, blocks), int64_t{kMaxWarps}});
  launch_pdl(gemv_kernel<T, Rows>, {blocks, static_cast<int>(warps * kWarp)}, stream, gemm,
             FastDivider::of(groups), FastDivider::of(gemm.batch_size[0]));
}

}  // namespace

void multiply_gemv(const GemmLaunch& gemm, const Chip& chip, Stream stream) {
  with_tensor_core_type(gemm.dtypes[kA],
                        [&](auto value) { launch_gemv<decltype(value)>(gemm, chip, stream); });
}

}  // namespace gpuops::kernels::sm90
