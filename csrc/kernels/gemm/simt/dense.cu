#include "kernels/gemm/simt/tile_product.cuh"
#include "kernels/launch.h"

namespace gpuops::kernels {
namespace {

// Work is numbered as [splits, batch, down, across].
struct Tiling {
  int64_t tiles_n, tiles_m, count, k_per_split;
  char* partials;
  const uint32_t* needs_repair;
};

template <class T, int Side, bool Repairs = false>
__global__ void __launch_bounds__(kTileThreads, 2)
    simt_kernel(const __grid_constant__ GemmLaunch gemm, const Tiling tiles) {
  for (int64_t tile = blockIdx.x; tile < tiles.count; tile += gridDim.x) {
    const Division in_row = divide(tile, tiles.tiles_n),
                   in_entry = divide(in_row.quotient, tiles.tiles_m);
    const int64_t column = in_row.remainder * Side, row = in_entry.remainder * Side;
    const auto [split, entry] = divide(in_entry.quotient, gemm.batch());
    const auto [outer, inner] = divide(entry, gemm.batch_size[0]);
    const int64_t begin = split * tiles.k_per_split,
                  end = smaller(begin + tiles.k_per_split, gemm.k);
    const StridedLines<T> a{gemm.operand<T>(kA, inner, outer), gemm.m};
    const StridedLines<T> b{gemm.operand<T>(kB, inner, outer).transposed(), gemm.n};
    const Matrix c = tiles.partials ? partial_sums<AccOf<T>>(gemm, tiles.partials, split, entry)
                                    : gemm.operand<T>(kC, inner, outer);
    const Matrix bias = tiles.partials ? Matrix{} : gemm.operand<T>(kBias, inner, outer);
    // Partial sums are read in pairs, so the padding of a row gets its zero too.
    const TilePlace place{row, gemm.m, column, tiles.partials ? c.row_stride : gemm.n};
    // Only now, so that the divisions overlap the kernel ahead.
    pdl_wait();
    if (Repairs && *tiles.needs_repair == 0) return;
    if (Repairs && !TileProduct<T, Side>::has_nan(c, place)) continue;
    TileProduct<T, Side> product;
    product.fetch_bias(bias, place);
    product.multiply(a, row, b, column, begin, end);
    if (sizeof(T) < sizeof(AccOf<T>) && (tiles.partials || gemm.has_accumulator_result())) {
      product.template store<AccOf<T>>(c, bias, place);
    } else {
      product.template store<T, Repairs>(c, bias, place);
    }
  }
}

template <class Kernel>
void launch_simt(Kernel kernel, const GemmLaunch& gemm, const SimtPlan& plan, char* partials,
                 const uint32_t* needs_repair, const Chip& chip, Stream stream) {
  const int64_t tiles_n = ceil_div(gemm.n, plan.side()), tiles_m = ceil_div(gemm.m, plan.side());
  const Tiling tiles{tiles_n,          tiles_m,  tiles_n * tiles_m * gemm.batch() * plan.splits,
                     plan.k_per_split, partials, needs_repair};
  launch_pdl(kernel, smaller(tiles.count, kTileBlocksPerSm * chip.sm_count), kTileThreads, stream,
             gemm, tiles);
}

}  // namespace

void multiply_simt(const GemmLaunch& gemm, const SimtPlan& plan, char* partials, const Chip& chip,
                   Stream stream) {
  with_float_type(gemm.dtypes[kA], [&](auto value) {
    using T = decltype(value);
    constexpr int kMaxSide = largest_tile_side(sizeof(T));
    launch_simt(plan.side() == 16   ? simt_kernel<T, 16>
                : plan.side() == 32 ? simt_kernel<T, 32>
                : plan.side() == 64 ? simt_kernel<T, 64>
                                    : simt_kernel<T, kMaxSide>,
                gemm, plan, partials, nullptr, chip, stream);
  });
}

void repair_product(const GemmLaunch& gemm, const uint32_t* needs_repair, const Chip& chip,
                    Stream stream) {
  static_assert(kSimtTiles[2].side == kRepairedSide);
  launch_simt(simt_kernel<float, kRepairedSide, true>, gemm, {2, 1, gemm.k}, nullptr, needs_repair,
              chip, stream);
}

}  // namespace gpuops::kernels
