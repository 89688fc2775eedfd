#include "kernels/gemm/simt/tile_product.cuh"
#include "kernels/launch.h"

namespace gpuops::kernels {
namespace {

// Work is numbered as [splits, batch, down, across].
struct Tiling {
  int64_t across, down, count, split_depth;
  char* partials;
  const uint32_t* needs_repair;
};

template <class T, int Side, bool Repairs = false>
__global__ void __launch_bounds__(kTileThreads, 2)
    tiled_kernel(const GPUOPS_IN_PLACE GemmLaunch gemm, const Tiling tiles) {
  for (int64_t tile = blockIdx.x; tile < tiles.count; tile += gridDim.x) {
    const Division in_row = divide(tile, tiles.across),
                   in_entry = divide(in_row.quotient, tiles.down);
    const int64_t column = in_row.remainder * Side, row = in_entry.remainder * Side;
    const auto [split, entry] = divide(in_entry.quotient, gemm.batch());
    const auto [outer, inner] = divide(entry, gemm.batch_size[0]);
    const int64_t begin = split * tiles.split_depth,
                  end = smaller(begin + tiles.split_depth, gemm.k);
    const StridedLines<T> a{gemm.operand<T>(kA, inner, outer), gemm.m};
    const StridedLines<T> b{gemm.operand<T>(kB, inner, outer).transposed(), gemm.n};
    const Matrix c = tiles.partials ? partial_sums<SumOf<T>>(gemm, tiles.partials, split, entry)
                                    : gemm.operand<T>(kC, inner, outer);
    const Matrix bias = tiles.partials ? Matrix{} : gemm.operand<T>(kBias, inner, outer);
    // Partial sums are read in pairs, so the padding of a row gets its zero too.
    const TilePlace place{row, gemm.m, column, tiles.partials ? c.row_stride : gemm.n};
    // Only now, so that the divisions overlap the kernel ahead.
    take_turn();
    if (Repairs && *tiles.needs_repair == 0) return;
    if (Repairs && !TileProduct<T, Side>::has_nan(c, place)) continue;
    TileProduct<T, Side> product;
    product.fetch_bias(bias, place);
    product.multiply(a, row, b, column, begin, end);
    if (sizeof(T) < sizeof(SumOf<T>) && tiles.partials) {
      product.template store<SumOf<T>>(c, {}, place);
    } else {
      product.template store<T, Repairs>(c, bias, place);
    }
  }
}

template <class Kernel>
void launch_tiled(Kernel kernel, const GemmLaunch& gemm, const TiledPlan& plan, char* partials,
                  const uint32_t* needs_repair, const Chip& chip, Stream stream) {
  const int64_t across = ceil_div(gemm.n, plan.side), down = ceil_div(gemm.m, plan.side);
  const Tiling tiles{across,           down,     across * down * gemm.batch() * plan.splits,
                     plan.split_depth, partials, needs_repair};
  launch_overlapping(kernel,
                     smaller(tiles.count, kTileBlocksPerMultiprocessor * chip.multiprocessors),
                     kTileThreads, stream, gemm, tiles);
}

}  // namespace

void multiply_tiled(const GemmLaunch& gemm, const TiledPlan& plan, char* partials, const Chip& chip,
                    Stream stream) {
  with_float_type(gemm.number, [&](auto value) {
    using T = decltype(value);
    constexpr int kLargest = largest_tile_side(sizeof(T));
    launch_tiled(plan.side == 16   ? tiled_kernel<T, 16>
                 : plan.side == 32 ? tiled_kernel<T, 32>
                 : plan.side == 64 ? tiled_kernel<T, 64>
                                   : tiled_kernel<T, kLargest>,
                 gemm, plan, partials, nullptr, chip, stream);
  });
}

void repair_product(const GemmLaunch& gemm, const uint32_t* needs_repair, const Chip& chip,
                    Stream stream) {
  launch_tiled(tiled_kernel<float, kRepairedSide, true>, gemm, {kRepairedSide, 1, gemm.k}, nullptr,
               needs_repair, chip, stream);
}

}  // namespace gpuops::kernels
