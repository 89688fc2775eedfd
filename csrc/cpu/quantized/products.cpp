// A few rows read quantised weights in place. For more, each thread expands a slab of the result's
// columns at a time, which stays in its cache, and multiplies that as usual.
#include <memory>

#include "cpu/cpu.h"
#include "cpu/simd/table.h"
#include "ops/diagnostics.h"

namespace gpuops::cpu {
namespace {

// Beyond these, a slab repays its making. It does so sooner where bfloat16 is multiplied in pairs.
constexpr int64_t kMaxPackedRows = 24, kMaxPackedRowsBesidePairs = 16;
constexpr int64_t kSlabBytes = 2 << 20, kMinSlabColumns = 128, kMaxSlabColumns = 1024;

Product columns_of(const Product& gemm, int64_t first, int64_t end) {
  Product part{gemm.part({0, 0, first * gemm.bias.column_stride, first * gemm.c.column_stride}),
               gemm.a_picks};
  part.n = end - first;
  return part;
}

void multiply_by_slabs(const Product& gemm, const PackedFactor& b, int64_t matrix, int64_t first,
                       int64_t end) {
  const int64_t column_bytes = larger(gemm.k, 1) * bytes_of(gemm.dtypes[kA]);
  const int64_t most =
      std::clamp(round_up(kSlabBytes / column_bytes, 64), kMinSlabColumns, kMaxSlabColumns);
  const std::unique_ptr<char[]> slab(new char[smaller(most, end - first) * column_bytes]);
  for (; first < end; first += most) {
    Product part = columns_of(gemm, first, smaller(first + most, end));
    const PackedWindow window = b.is_transposed ? PackedWindow{matrix, 1, first, part.n, 0, gemm.k}
                                                : PackedWindow{matrix, 1, 0, gemm.k, first, part.n};
    if (gemm.k > 0)
      simd().expand_rows({b.packed, window, gemm.dtypes[kA], slab.get()}, 0, window.rows);
    part.b = b.is_transposed ? Matrix{slab.get(), 1, gemm.k} : Matrix{slab.get(), part.n, 1};
    multiply(part);
  }
}

}  // namespace

void run(const DequantizeJob& job) {
  note_kernel("dequantize");
  const int64_t row_bytes = job.window.columns * bytes_of(job.dtype);
  parallel_for(job.window.matrices * job.window.rows, kBytesPerThread / row_bytes,
               [&](int64_t begin, int64_t end) { simd().expand_rows(job, begin, end); });
}

void multiply(const Product& gemm, const PackedFactor& b, int64_t matrix) {
  const bool has_pairs = gemm.dtypes[kA] == DType::kBFloat16 && bfloat16_routine();
  const bool reads_in_place =
      b.is_transposed && gemm.m <= (has_pairs ? kMaxPackedRowsBesidePairs : kMaxPackedRows) &&
      gemm.k > 0 && !gemm.is_invariant && gemm.dtypes[kA] != DType::kFloat64;
  note_kernel(reads_in_place ? "packed_dots" : "packed_slabs");
  // Threads share out whole units of columns, so that a window starts where a scale does.
  constexpr int64_t kUnit = 2 * kScaleUnit;
  const int64_t per_unit = kUnit * gemm.m * larger(gemm.k, 1);
  parallel_for(
      ceil_div(gemm.n, kUnit), kProductsPerThread / per_unit, [&](int64_t begin, int64_t end) {
        const int64_t first = begin * kUnit, last = smaller(end * kUnit, gemm.n);
        reads_in_place
            ? simd().multiply_packed_rows(columns_of(gemm, first, last), b.packed, matrix, first)
            : multiply_by_slabs(gemm, b, matrix, first, last);
      });
}

void run(const Gemm& gemm, const PackedFactor& b) {
  for (int64_t i = 0; i < count_points(gemm.batch); ++i)
    multiply(Product{gemm.part(locate(gemm.batch, i))}, b, 0);
}

}  // namespace gpuops::cpu
