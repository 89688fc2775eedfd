// grouped_matmul, and _grouped_outer, its weight gradient.
#include "ops/gemm/grouped_aten.h"
#include "ops/gemm/multiplier.h"
#include "ops/index/indexing.h"
#include "ops/operators.h"

namespace gpuops {
namespace {

// Checks what both operators take, and returns the number of rows.
c10::SymInt check_grouped_rows(const Call& call, const GroupedRows& rows) {
  const at::Tensor &x = rows.x, &offsets = rows.offsets, &index = rows.index;
  check_factor(call, "x", x, x);
  TORCH_CHECK(x.dim() == 2, call, "x must be [rows, K], but has shape ", x.sym_sizes());
  call.check_operand("offsets", offsets, x);
  check_index_dtype(call, "offsets", offsets);
  TORCH_CHECK(offsets.dim() == 1, call, "offsets must have one dimension, but has shape ",
              offsets.sym_sizes());
  const IndexMode mode = parse_mode(call, rows.mode);
  if (!index.defined()) return x.sym_size(0);
  check_index(call, index, x, 0);
  TORCH_CHECK(index.dim() == 1, call, "index must have one dimension, but has shape ",
              index.sym_sizes());
  check_bound_not_zero(call, {index, mode, 0, 0}, x.sym_size(0));
  return index.sym_size(0);
}

void check_weight(const Call& call, const GroupedRows& rows, const at::Tensor& weight,
                  bool transposed) {
  check_factor(call, "weight", weight, rows.x);
  const auto mismatch = [&] {
    return c10::str(call, "weight must be ", transposed ? "[G, N, K]" : "[G, K, N]",
                    " with K = ", rows.x.sym_size(1), " from x, but has shape ",
                    weight.sym_sizes());
  };
  TORCH_CHECK(weight.dim() == 3, mismatch());
  const c10::SymInt groups = weight.sym_size(0), ends = rows.offsets.sym_size(0);
  TORCH_SYM_CHECK(groups.sym_eq(ends), call, "offsets must hold the end of each of the ", groups,
                  " groups in weight, but has length ", ends,
                  TORCH_GUARD_OR_FALSE(ends.sym_eq(groups + 1))
                      ? "; if it starts with 0, as a CSR pointer does, pass offsets[1:]"
                      : "");
  TORCH_SYM_CHECK(weight.sym_size(transposed ? 2 : 1).sym_eq(rows.x.sym_size(1)), mismatch());
}

void check_group_bias(const Call& call, const GroupedRows& rows, const at::Tensor& bias,
                      const c10::SymInt& width) {
  check_factor(call, "bias", bias, rows.x);
  const auto mismatch = [&] {
    return c10::str(call, "bias must be [G, N] = [", rows.offsets.sym_size(0), ", ", width,
                    "], but has shape ", bias.sym_sizes());
  };
  TORCH_CHECK(bias.dim() == 2, mismatch());
  TORCH_SYM_CHECK(bias.sym_size(0).sym_eq(rows.offsets.sym_size(0)), mismatch());
  TORCH_SYM_CHECK(bias.sym_size(1).sym_eq(width), mismatch());
}

Matrix last_matrix(const at::Tensor& tensor, bool transposed = false) {
  const Matrix matrix{readable(tensor), tensor.stride(-2), tensor.stride(-1)};
  return transposed ? matrix.transposed() : matrix;
}

// Fills in the groups and the index, and runs the job. in_aten() does the same work through ATen.
template <class InAten>
void run_groups(const Call& call, const GroupedRows& rows, GroupedGemm job, Multiplier multiplier,
                InAten in_aten) {
  const auto byte_stride = [](const at::Tensor& t) { return t.stride(0) * t.element_size(); };
  job.groups = {Indexing{rows.offsets, IndexMode::kRaise, 0, 0}.indices(call, rows.count()),
                byte_stride(rows.offsets), rows.offsets.size(0)};
  if (rows.index.defined() && rows.count() > 0) {
    const Indexing indexing{rows.index, parse_mode(call, rows.mode), 0, 0};
    job.picker = {indexing.indices(call, rows.x.size(0)), byte_stride(rows.index)};
  }
  job.gemm.batch_size[0] = job.groups.count;
  job.gemm.batch_size[1] = 1;

  const at::Device device = rows.x.device();
  const bool hands_over =
      job.has_products() && job.gemm.k > 0 &&
      (multiplier == Multiplier::kTorch ||
       (multiplier == Multiplier::kAuto && call.kernels().prefers_aten(job, device)));
  // With no columns, the kernels only check the offsets and the index.
  if (hands_over) job.gemm.n = 0;
  call.kernels().run(job, device);
  if (hands_over) in_aten();
}

}  // namespace

at::Tensor GroupedMatmul::run(const Call& call, Input x, Input weight, Input offsets,
                              OptionalInput index, OptionalInput maybe_bias, bool transpose_weight,
                              Text mode) {
  const GroupedRows rows{x, offsets, index.value_or(at::Tensor()), mode};
  const at::Tensor bias = maybe_bias.value_or(at::Tensor());
  const c10::SymInt count = check_grouped_rows(call, rows);
  check_weight(call, rows, weight, transpose_weight);
  const c10::SymInt width = weight.sym_size(transpose_weight ? 1 : 2);
  if (bias.defined()) check_group_bias(call, rows, bias, width);
  const Multiplier multiplier = chosen_multiplier(call);
  at::Tensor result = call.result({count, width}, x.scalar_type(), x.device());
  if (!call.has_data()) return result;

  GroupedGemm job{
      {GemmDTypes::all(*dtype_of(x.scalar_type())), result.size(0), result.size(1), x.size(1)}};
  job.gemm.matrix[kA] = last_matrix(x);
  job.gemm.matrix[kB] = last_matrix(weight, transpose_weight);
  job.gemm.matrix[kC] = last_matrix(result);
  job.gemm.batch_stride[0][kB] = weight.stride(0);
  if (bias.defined()) {
    job.gemm.matrix[kBias] = {readable(bias), 0, bias.stride(1)};
    job.gemm.batch_stride[0][kBias] = bias.stride(0);
  }
  run_groups(call, rows, job, multiplier, [&] {
    result = multiply_groups_with_aten(rows, transpose_weight ? weight.mT() : weight, bias);
  });
  return result;
}

at::Tensor GroupedOuter::run(const Call& call, Input x, Input y, Input offsets, OptionalInput index,
                             bool transpose, Text mode) {
  const GroupedRows rows{x, offsets, index.value_or(at::Tensor()), mode};
  const c10::SymInt count = check_grouped_rows(call, rows);
  check_factor(call, "y", y, x);
  const auto mismatch = [&] {
    return c10::str(call, "y must be [", count, ", N], but has shape ", y.sym_sizes());
  };
  TORCH_CHECK(y.dim() == 2, mismatch());
  TORCH_SYM_CHECK(y.sym_size(0).sym_eq(count), mismatch());
  const Multiplier multiplier = chosen_multiplier(call);
  const at::Tensor &left = transpose ? y : x, &right = transpose ? x : y;
  at::Tensor result = call.result({offsets.sym_size(0), left.sym_size(1), right.sym_size(1)},
                                  x.scalar_type(), x.device());
  if (!call.has_data()) return result;

  GroupedGemm job{
      {GemmDTypes::all(*dtype_of(x.scalar_type())), result.size(1), result.size(2), y.size(0)},
      true};
  job.picked = transpose ? kB : kA;
  job.gemm.matrix[kA] = last_matrix(left, true);
  job.gemm.matrix[kB] = last_matrix(right);
  job.gemm.matrix[kC] = last_matrix(result);
  job.gemm.batch_stride[0][kC] = result.stride(0);
  run_groups(call, rows, job, multiplier,
             [&] { result = sum_outer_products_with_aten(rows, y, transpose); });
  return result;
}

}  // namespace gpuops
