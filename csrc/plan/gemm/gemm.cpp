#include "plan/gemm/gemm.h"

namespace gpuops {
namespace {

void fold_batch_into_rows(Gemm& gemm) {
  if (gemm.batch.empty() || gemm.batch[0].stride[kB] != 0) return;
  const Axis<4> axis = gemm.batch[0];
  if (gemm.m == 1) {
    gemm.a.row_stride = axis.stride[kA];
    gemm.bias.row_stride = axis.stride[kBias];
    gemm.c.row_stride = axis.stride[kC];
  } else if (axis.stride[kA] != gemm.m * gemm.a.row_stride ||
             axis.stride[kBias] != gemm.m * gemm.bias.row_stride ||
             axis.stride[kC] != gemm.m * gemm.c.row_stride) {
    return;
  }
  gemm.m *= axis.size;
  gemm.batch.pop_front();
}

// Makes a vector contiguous along one side, with a stride on the other that any alignment divides.
void settle_strides(Matrix& matrix, int64_t rows, int64_t columns) {
  if (columns == 1 && (rows == 1 || matrix.row_stride != 1)) {
    matrix.column_stride = 1;
  } else if (columns == 1) {
    matrix.column_stride = round_up(rows, kWidestWord);
  }
  if (rows == 1) matrix.row_stride = matrix.column_stride == 1 ? round_up(columns, kWidestWord) : 1;
}

}  // namespace

Gemm Gemm::transposed() const {
  Gemm swapped{
      dtypes,         n,     m,           k, b.transposed(), a.transposed(), bias.transposed(),
      c.transposed(), batch, is_invariant};
  std::swap(swapped.dtypes.of[kA], swapped.dtypes.of[kB]);
  for (auto& axis : swapped.batch) std::swap(axis.stride[kA], axis.stride[kB]);
  return swapped;
}

Gemm Gemm::part(const Offsets<4>& offsets, Axes<4> axes) const {
  const auto moved = [&](Matrix matrix, GemmOperand operand) {
    if (matrix.data) matrix.data += offsets[operand] * bytes_of(dtypes[operand]);
    return matrix;
  };
  return {dtypes,
          m,
          n,
          k,
          moved(a, kA),
          moved(b, kB),
          moved(bias, kBias),
          moved(c, kC),
          std::move(axes),
          is_invariant};
}

void simplify(Gemm& gemm) {
  fold_batch_into_rows(gemm);
  settle_strides(gemm.a, gemm.m, gemm.k);
  Matrix b_rows = gemm.b.transposed();
  settle_strides(b_rows, gemm.n, gemm.k);
  gemm.b = b_rows.transposed();
  if (gemm.n == 1) gemm.c.column_stride = 1;
  if (gemm.m == 1) gemm.c.row_stride = round_up(gemm.n, kWidestWord);
}

}  // namespace gpuops
