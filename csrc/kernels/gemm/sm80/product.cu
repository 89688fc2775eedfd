// One kernel for the dense product, the grouped one and its weight gradient. A block takes one
// tile. Layouts and epilogues are branches of it, not kernels of their own, which keeps the build
// short.
#include "kernels/gemm/sm80/launch.h"
#include "kernels/gemm/sm80/raster.cuh"
#include "kernels/gemm/sm80/tile_store.cuh"

namespace gpuops::kernels::sm80 {
namespace {

// Blocks are numbered as [parts, tiles]. A part is one of the table's, or a split of a dense
// product.
struct Tiling {
  uint32_t tiles_m, swizzle;
  FastDivider tiles_n, tiles_per_part;
  int32_t width;  // of what is stored
  bool is_gated;
};

struct Work {
  int32_t row, end_row, column, first_k, end_k;
  int32_t inner, outer;  // in the batch
  char* partial_sums;    // null if it has the whole of K
};

template <class Tile>
GPUOPS_DEVICE Work find_work(const Product& product, const Tiling& tiling, uint32_t number) {
  const GemmLaunch& gemm = product.job.gemm;
  const GroupTable& table = product.table;
  Work work{0, int32_t(gemm.m), 0, 0, int32_t(gemm.k)};
  uint32_t tile = blockIdx.x - number * tiling.tiles_per_part.divisor, tiles_m = tiling.tiles_m;
  if (!table.starts) {
    const uint32_t splits = product.plan.splits, entry = number / splits, split = number % splits;
    work.first_k = split * product.plan.k_per_split;
    work.end_k = smaller(work.first_k + product.plan.k_per_split, gemm.k);
    work.inner = entry % uint32_t(gemm.batch_size[0]),
    work.outer = entry / uint32_t(gemm.batch_size[0]);
    if (splits > 1)
      work.partial_sums = partial_sums<float>(gemm, product.partials, split, entry).data;
  } else if (product.job.groups_along_k) {
    const GroupPart part = table.part(number);
    work.first_k = part.first_row, work.end_k = part.end_row, work.inner = part.group;
    if (part.parts > 1) work.partial_sums = table.partial_sums<float>(gemm, part, number).data;
  } else {
    const GroupPart group = table.group(
        last_at_most_8ary(table.groups, number, [&](uint32_t g) { return table.starts[g].part; }));
    work.row = group.first_row, work.end_row = group.end_row, work.inner = group.group;
    tile = blockIdx.x - group.first_part * tiling.tiles_n.divisor, tiles_m = group.parts;
  }
  const TilePlace place = swizzled_raster(tile, tiles_m, tiling.tiles_n, tiling.swizzle);
  work.row += place.m * Tile::kRows, work.column = place.n * Tile::kColumns >> tiling.is_gated;
  return work;
}

template <class LineOf>
GPUOPS_DEVICE TileSource<LineOf> source_of(const Operand& operand, const Work& work,
                                           LineOf line_of) {
  const int64_t offset =
      work.inner * operand.batch_stride[0] + work.outer * operand.batch_stride[1];
  return {operand.data + 2 * offset, 2 * operand.pitch, int32_t(operand.lines), line_of};
}

template <class Tile>
GPUOPS_DEVICE Output output_of(const GemmLaunch& gemm, const Tiling& tiling, const Work& work) {
  using T = typename Tile::Half;
  const FragmentPlace place{work.row + Tile::first_row(),
                            work.column + (Tile::first_column() >> tiling.is_gated), work.end_row,
                            tiling.width};
  if (work.partial_sums) return {{work.partial_sums, partial_pitch(gemm.n), 1}, {}, place, true};
  return {gemm.operand<T>(kC, work.inner, work.outer),
          gemm.operand<T>(kBias, work.inner, work.outer), place, gemm.has_accumulator_result()};
}

template <class Tile>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kBlocksAtOnce)
    product_kernel(const __grid_constant__ Product product, const __grid_constant__ Tiling tiling) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(128) char shared[];
  const GroupedGemm& job = product.job;
  pdl_wait();
  const uint32_t number = tiling.tiles_per_part.divide(blockIdx.x);
  if (product.table.starts && number >= product.table.parts()) return;
  const Work work = find_work<Tile>(product, tiling, number);
  // The main loop has no registers to spare for it.
  __shared__ Work kept;
  if (threadIdx.x == 0) kept = work;

  const auto a = source_of(product.a, work, [&](int line) -> int32_t {
    return work.row + line < work.end_row ? work.row + line : -1;
  });
  // A gated warp takes 32 gates, and then their values from the second half of b.
  const auto b = source_of(product.b, work, [&](int line) -> int32_t {
    const int32_t column = work.column + (tiling.is_gated ? line / 64 * 32 + line % 32 : line);
    return column >= tiling.width
               ? -1
               : column + (tiling.is_gated && line % 64 >= 32 ? tiling.width : 0);
  });
  Accumulators<Tile> acc = {};
  const auto run = [&](auto layouts) {
    multiply_tile<Tile>(layouts, acc, shared_address(shared), job.picker, a, b, work.first_k,
                        work.end_k);
  };
  if (job.groups_along_k && job.picker.has_index()) {
    job.picked == kA ? run(Layouts<false, false, kA>{}) : run(Layouts<false, false, kB>{});
  } else if (product.a.is_k_major) {
    product.b.is_k_major ? run(Layouts<true, true>{}) : run(Layouts<true, false>{});
  } else {
    product.b.is_k_major ? run(Layouts<false, true>{}) : run(Layouts<false, false>{});
  }
  store_tile<Tile>(acc, shared, output_of<Tile>(job.gemm, tiling, kept), product.fusion);
#endif
}

template <class Tile>
void launch_product(const Product& product, const Chip& chip, Stream stream) {
  const GemmLaunch& gemm = product.job.gemm;
  const bool is_grouped = product.table.starts, cuts_m = is_grouped && !product.job.groups_along_k;
  const int64_t tiles_m = cuts_m ? 1 : ceil_div(gemm.m, Tile::kRows),
                tiles_n = ceil_div(gemm.n, Tile::kColumns);
  const int64_t width = product.fusion.width(gemm.n);
  const int64_t parts = is_grouped ? product.table.max_parts : gemm.batch() * product.plan.splits;
  allow_all_shared_memory<product_kernel<Tile>>();
  launch_pdl(product_kernel<Tile>, {parts * tiles_m * tiles_n, Tile::kThreads, Tile::kSharedBytes},
             stream, product,
             Tiling{uint32_t(tiles_m), uint32_t(raster_swizzle(chip)), FastDivider::of(tiles_n),
                    FastDivider::of(tiles_m * tiles_n), int32_t(width), width != gemm.n});
}

}  // namespace

void multiply(const Product& product, const Chip& chip, Stream stream) {
  with_type<Float16, BFloat16>(product.job.gemm.dtypes[kA], [&](auto value) {
    using T = decltype(value);
    constexpr decltype(&multiply) kLaunches[] = {launch_product<Tile<T, kSm80Wide>>,
                                                 launch_product<Tile<T, kSm80Square>>,
                                                 launch_product<Tile<T, kSm80Low>>};
    kLaunches[product.plan.tile](product, chip, stream);
  });
}

}  // namespace gpuops::kernels::sm80
