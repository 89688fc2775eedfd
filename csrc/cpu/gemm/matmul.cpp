// Cuts products into blocks for the threads. Each block packs its own operands, so threads never
// wait for one another, and K is cut the same way whatever their number.
#include <numeric>

#include "cpu/cpu.h"
#include "cpu/simd/table.h"
#include "ops/diagnostics.h"

namespace gpuops::cpu {
namespace {

// Reading a value of b from memory takes about as long as using it for this many rows.
constexpr int64_t kRowsPerRead = 8;
// With fewer columns than one AVX-512 vector holds, the transposed product fills vectors better.
constexpr int64_t kMinColumns = 16;

bool has_contiguous_side(const Matrix& matrix, const Picks& picks) {
  return (matrix.row_stride == 1 && !picks.rows) || (matrix.column_stride == 1 && !picks.columns);
}

// That routine flushes subnormal numbers, and without products the bias must come out whole.
// Whether it can be used depends on a's layout.
bool multiplies_pairs(const Product& gemm) {
  return gemm.dtypes[kA] == DType::kBFloat16 && !gemm.is_invariant && gemm.k > 0 &&
         bfloat16_routine() && has_contiguous_side(gemm.a, gemm.a_picks) &&
         has_contiguous_side(gemm.b, gemm.b_picks);
}

// Whether there are so few rows that packing b would cost more than it saves.
bool is_skinny(const Product& gemm) {
  if (gemm.is_invariant || gemm.b_picks.any() || !has_contiguous_side(gemm.b, {})) return false;
  // Packed pairs multiply twice as fast.
  constexpr int64_t kMaxRowsBesidePairs = 8, kMaxScaledRows = 12, kMaxDottedRows = 24;
  // Narrower vectors have registers for three rows at a time, and each three widen b again.
  constexpr int64_t kMaxWideningRows = 9;
  const bool widens_often = is_half(gemm.dtypes[kA]) && simd().vector_bytes < 64;
  const bool takes_dots = gemm.b.row_stride == 1;
  // A dot product ends by adding up its lanes, which a short K does not repay.
  const int64_t repaid =
      takes_dots ? std::max<int64_t>(gemm.k * bytes_of(gemm.dtypes[kA]) / kCacheLine, 1) : gemm.m;
  return gemm.m <= std::min(repaid, multiplies_pairs(gemm) ? kMaxRowsBesidePairs
                                    : !takes_dots          ? kMaxScaledRows
                                    : widens_often         ? kMaxWideningRows
                                                           : kMaxDottedRows);
}

Multiply choose_routine(const Product& gemm) {
  const SimdTable& table = simd();
  if (is_skinny(gemm)) return note_kernel("matmul_skinny"), table.multiply_skinny;
  if (multiplies_pairs(gemm)) return note_kernel("matmul_avx512_bf16"), bfloat16_routine();
  return note_kernel(table.matmul_name), table.multiply;
}

// Into how many parts to cut the rows and the columns, so that threads pack as little as possible.
std::pair<int64_t, int64_t> choose_grid(const Product& gemm, int64_t parts) {
  const auto packed = [&](int64_t parts_m) {
    return gemm.m / parts_m + gemm.n / (parts / parts_m);
  };
  int64_t best = 1;
  for (int64_t parts_m = 2; parts_m <= parts && !is_skinny(gemm); ++parts_m) {
    if (parts % parts_m == 0 && packed(parts_m) < packed(best)) best = parts_m;
  }
  return {best, parts / best};
}

void multiply_blocks(const Product& gemm) {
  const Multiply routine = choose_routine(gemm);
  const int64_t batch = count_points(gemm.batch);
  const double products = double(gemm.m + kRowsPerRead) * gemm.n * std::max<int64_t>(gemm.k, 1);
  const auto threads = static_cast<int64_t>(
      std::clamp<double>(products * batch / kProductsPerThread, 1, thread_count()));
  if (threads == 1 && batch == 1) return routine(gemm);

  // A long batch shares out evenly enough as it is.
  const auto [parts_m, parts_n] =
      choose_grid(gemm, batch >= 8 * threads ? 1 : threads / std::gcd(threads, batch));
  const int64_t rows = ceil_div(gemm.m, parts_m);
  const int64_t columns = round_up(ceil_div(gemm.n, parts_n), kMinColumns);
  const Axes<4> blocks = [&, parts_m = parts_m, parts_n = parts_n] {
    Axes<4> axes{
        {parts_n,
         {0, columns * gemm.b.column_stride, columns * gemm.bias.column_stride,
          columns * gemm.c.column_stride}},
        {parts_m,
         {rows * gemm.a.row_stride, 0, rows * gemm.bias.row_stride, rows * gemm.c.row_stride}}};
    axes.append(gemm.batch.begin(), gemm.batch.end());
    return axes;
  }();

  const int64_t count = count_points(blocks);
  parallel_for(count, count / threads, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t column = i % blocks[0].size * columns;
      const int64_t row = i / blocks[0].size % blocks[1].size * rows;
      if (row >= gemm.m || column >= gemm.n) continue;
      Product block{gemm.part(locate(blocks, i)), gemm.a_picks, gemm.b_picks};
      block.m = std::min(rows, gemm.m - row);
      block.n = std::min(columns, gemm.n - column);
      if (block.a_picks.rows) block.a_picks.rows += row;
      if (block.b_picks.columns) block.b_picks.columns += column;
      routine(block);
    }
  });
}

}  // namespace

void multiply(const Product& gemm) {
  multiply_blocks(gemm.n < kMinColumns && gemm.n < gemm.m ? gemm.transposed() : gemm);
}

void run(const Gemm& gemm) { multiply(Product{gemm}); }

bool prefers_aten(const Gemm& gemm) {
  if (!is_half(gemm.dtypes[kA]))
    return simd().vector_bytes == kWidestWord;  // which nobody has tuned
  // So few rows are bound by reading b, whatever multiplies them.
  constexpr int64_t kMaxMemoryBoundRows = 4;
  return gemm.dtypes[kA] == DType::kBFloat16 && has_tile_units() &&
         std::min(gemm.m, gemm.n) > kMaxMemoryBoundRows;
}

}  // namespace gpuops::cpu
