#include "core/tiled_plan.h"
#include "kernels/launch.h"
#include "kernels/portable/tile_product.cuh"

namespace gpuops::kernels {
namespace {

template <class T, int Side>
GPUOPS_HOST_DEVICE int64_t count_tiles(const GemmLaunch& gemm) {
  return ceil_div(gemm.m, Side) * ceil_div(gemm.n, Side) * gemm.batch();
}

template <class T, int Side>
__global__ void __launch_bounds__(kTileThreads)
    tiled_kernel(const GPUOPS_IN_PLACE GemmLaunch gemm, const uint32_t* only_if) {
  take_turn();
  if (only_if && *only_if == 0) return;
  const int64_t across = ceil_div(gemm.n, Side), down = ceil_div(gemm.m, Side);
  for (int64_t tile = blockIdx.x; tile < count_tiles<T, Side>(gemm); tile += gridDim.x) {
    const Division in_row = divide(tile, across), in_entry = divide(in_row.quotient, down);
    const int64_t column = in_row.remainder * Side, row = in_entry.remainder * Side;
    const auto [outer, inner] = divide(in_entry.quotient, gemm.batch_size[0]);
    const StridedLines<T> a{gemm.operand<T>(kA, inner, outer), gemm.m};
    const StridedLines<T> b{gemm.operand<T>(kB, inner, outer).transposed(), gemm.n};
    TileProduct<T, Side> product;
    product.multiply(a, row, b, column, 0, gemm.k);
    product.store(gemm.operand<T>(kC, inner, outer), gemm.operand<T>(kBias, inner, outer), row,
                  gemm.m, column, gemm.n);
  }
}

template <class T, int Side>
void launch_tiled(const GemmLaunch& gemm, const Chip& chip, const uint32_t* only_if,
                  Stream stream) {
  launch_overlapping(
      tiled_kernel<T, Side>,
      smaller(count_tiles<T, Side>(gemm), kTileBlocksPerMultiprocessor * chip.multiprocessors),
      kTileThreads, stream, gemm, only_if);
}

}  // namespace

void multiply_tiled(const GemmLaunch& gemm, const Chip& chip, const uint32_t* only_if,
                    Stream stream) {
  const int side = choose_tile_side(gemm, chip);
  with_float_type(gemm.number, [&](auto value) {
    using T = decltype(value);
    (side == 16   ? launch_tiled<T, 16>
     : side == 32 ? launch_tiled<T, 32>
     : side == 64 ? launch_tiled<T, 64>
                  : launch_tiled < T,
     sizeof(T) < 8 ? 128 : 64 >)(gemm, chip, only_if, stream);
  });
}

}  // namespace gpuops::kernels
