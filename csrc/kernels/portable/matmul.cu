#include "kernels/launch.h"
#include "kernels/portable/tile_product.cuh"

namespace gpuops::kernels {
namespace {

template <class T, int Span>
GPUOPS_HOST_DEVICE int64_t count_tiles(const GemmLaunch& gemm) {
  constexpr int kSide = TileProduct<T, Span>::kSide;
  return ceil_div(gemm.m, kSide) * ceil_div(gemm.n, kSide) * gemm.batch();
}

template <class T, int Span>
__global__ void __launch_bounds__(kTileThreads)
    tiled_kernel(const GPUOPS_IN_PLACE GemmLaunch gemm, const uint32_t* only_if) {
  take_turn();
  if (only_if && *only_if == 0) return;
  constexpr int kSide = TileProduct<T, Span>::kSide;
  const int64_t across = ceil_div(gemm.n, kSide), down = ceil_div(gemm.m, kSide);
  for (int64_t tile = blockIdx.x; tile < count_tiles<T, Span>(gemm); tile += gridDim.x) {
    const int64_t column = tile % across * kSide, row = tile / across % down * kSide;
    const int64_t entry = tile / across / down;
    const int64_t inner = entry % gemm.batch_size[0], outer = entry / gemm.batch_size[0];
    const StridedLines<T> a{gemm.operand<T>(kA, inner, outer), gemm.m};
    const StridedLines<T> b{gemm.operand<T>(kB, inner, outer).transposed(), gemm.n};
    TileProduct<T, Span> product;
    product.multiply(a, row, b, column, 0, gemm.k);
    product.store(gemm.operand<T>(kC, inner, outer), gemm.operand<T>(kBias, inner, outer), row,
                  gemm.m, column, gemm.n);
  }
}

template <class T, int Span>
void launch_tiled(const GemmLaunch& gemm, const Chip& chip, const uint32_t* only_if,
                  Stream stream) {
  launch_overlapping(
      tiled_kernel<T, Span>,
      smaller(count_tiles<T, Span>(gemm), kTileBlocksPerMultiprocessor * chip.multiprocessors),
      kTileThreads, stream, gemm, only_if);
}

}  // namespace

void multiply_tiled(const GemmLaunch& gemm, const Chip& chip, const uint32_t* only_if,
                    Stream stream) {
  with_float_type(gemm.number, [&](auto value) {
    using T = decltype(value);
    // Large tiles halve the loads per product, once there are enough to fill the chip. Their sums
    // would not fit the registers in float64.
    if constexpr (sizeof(T) < 8) {
      if (smaller(gemm.m, gemm.n) > TileProduct<T, 4>::kSide &&
          count_tiles<T, 8>(gemm) >= chip.multiprocessors) {
        return launch_tiled<T, 8>(gemm, chip, only_if, stream);
      }
    }
    launch_tiled<T, 4>(gemm, chip, only_if, stream);
  });
}

}  // namespace gpuops::kernels
