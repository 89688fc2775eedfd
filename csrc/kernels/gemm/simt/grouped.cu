// Grouped products on SIMT cores. Rows are gathered as a tile loads them.
#include "kernels/gemm/simt/tile_product.cuh"
#include "kernels/launch.h"

namespace gpuops::kernels {
namespace {

// Lines whose number, or whose K, is a position that may pick a stored row.
template <class T>
struct PickedLines {
  StridedLines<T> stored;
  RowPicker picker;
  bool picks_k;

  GPUOPS_DEVICE bool is_k_major() const { return stored.is_k_major(); }

  // As StridedLines::load.
  template <int Gap, int Count>
  GPUOPS_DEVICE void load(T (&values)[Count], int64_t line, int64_t k, int64_t end) const {
    if (!picker.has_index()) return stored.template load<Gap>(values, line, k, end);
#pragma unroll
    for (T& value : values) {
      value = line < stored.lines && k < end ? picked(line, k) : T{};
      is_k_major() ? ++line : k += Gap;
    }
  }

  GPUOPS_DEVICE T picked(int64_t line, int64_t k) const {
    const int64_t row = picker.row_at(picks_k ? k : line);
    return row < 0 ? T{} : *stored.matrix.template at<T>(picks_k ? line : row, picks_k ? row : k);
  }
};

template <class T, int Side, bool Repairs = false>
__global__ void __launch_bounds__(kTileThreads, 2)
    grouped_kernel(const __grid_constant__ GroupedGemm job, const GroupTable table, int64_t tiles_m,
                   const uint32_t* needs_repair) {
  pdl_wait();
  if (Repairs && *needs_repair == 0) return;
  const GemmLaunch& gemm = job.gemm;
  const int64_t tiles_n = ceil_div(gemm.n, Side);
  for (int64_t tile = blockIdx.x; tile < table.parts() * tiles_m * tiles_n; tile += gridDim.x) {
    const auto number = static_cast<uint32_t>(tile / tiles_n / tiles_m);
    const GroupPart part = table.part(number);
    const int64_t column = tile % tiles_n * Side;
    const int64_t row = tile / tiles_n % tiles_m * Side + (job.groups_along_k ? 0 : part.first_row);
    const int64_t end_row = job.groups_along_k ? gemm.m : part.end_row;
    if (row >= end_row) continue;
    const PickedLines<T> a{{gemm.matrix[kA], end_row}, job.picker_of(kA), job.groups_along_k};
    const PickedLines<T> b{
        {gemm.operand<T>(kB, part.group, 0).transposed(), gemm.n}, job.picker_of(kB), true};
    const bool is_partial = job.groups_along_k && part.parts > 1;
    const Matrix c = is_partial ? table.partial_sums<AccOf<T>>(gemm, part, number)
                                : gemm.operand<T>(kC, part.group, 0);
    const TilePlace place{row, end_row, column, gemm.n};
    if (Repairs && !TileProduct<T, Side>::has_nan(c, place)) continue;
    TileProduct<T, Side> product;
    product.multiply(a, row, b, column, job.groups_along_k ? part.first_row : 0,
                     job.groups_along_k ? part.end_row : gemm.k);
    const Matrix bias = is_partial ? Matrix{} : gemm.operand<T>(kBias, part.group, 0);
    if (sizeof(T) < sizeof(AccOf<T>) && (is_partial || gemm.has_accumulator_result())) {
      product.template store<AccOf<T>>(c, bias, place);
    } else {
      product.template store<T, Repairs>(c, bias, place);
    }
  }
}

template <class Kernel>
void launch_grouped(Kernel kernel, int side, const GroupedGemm& job, const GroupTable& table,
                    const uint32_t* needs_repair, const Chip& chip, Stream stream) {
  const int64_t tiles_m = ceil_div(job.groups_along_k ? job.gemm.m : table.part_rows, side);
  const int64_t blocks = smaller(table.max_parts * tiles_m * ceil_div(job.gemm.n, side),
                                 kTileBlocksPerSm * chip.sm_count);
  launch_pdl(kernel, blocks, kTileThreads, stream, job, table, tiles_m, needs_repair);
}

}  // namespace

void multiply_groups_simt(const GroupedGemm& job, const GroupTable& table, const Chip& chip,
                          Stream stream) {
  const int side = simt_tile_side(job);
  with_float_type(job.gemm.dtypes[kA], [&](auto value) {
    using T = decltype(value);
    constexpr int kMaxSide = largest_tile_side(sizeof(T));
    launch_grouped(side == 64 ? grouped_kernel<T, 64> : grouped_kernel<T, kMaxSide>, side, job,
                   table, nullptr, chip, stream);
  });
}

void repair_groups(const GroupedGemm& job, const GroupTable& table, const uint32_t* needs_repair,
                   const Chip& chip, Stream stream) {
  launch_grouped(grouped_kernel<float, kRepairedSide, true>, kRepairedSide, job, table,
                 needs_repair, chip, stream);
}

}  // namespace gpuops::kernels
