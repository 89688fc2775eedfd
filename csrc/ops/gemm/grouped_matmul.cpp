// grouped_matmul, and _grouped_outer, its weight gradient.
#include "ops/gemm/grouped_aten.h"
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

Matrix last_matrix(const at::Tensor& tensor, bool transposed = false) {
  const Matrix matrix{readable(tensor), tensor.stride(-2), tensor.stride(-1)};
  return transposed ? matrix.transposed() : matrix;
}

void describe_groups(GroupedGemm& job, const Call& call, const GroupedRows& rows) {
  const auto byte_stride = [](const at::Tensor& t) { return t.stride(0) * t.element_size(); };
  job.groups = {Indexing{rows.offsets, IndexMode::kRaise, 0, 0}.indices(call, rows.count()),
                byte_stride(rows.offsets), rows.offsets.size(0)};
  if (rows.index.defined() && rows.count() > 0) {
    const Indexing indexing{rows.index, parse_mode(call, rows.mode), 0, 0};
    job.picker = {indexing.indices(call, rows.x.size(0)), byte_stride(rows.index)};
  }
  job.gemm.batch_size[0] = job.groups.count;
  job.gemm.batch_size[1] = 1;
}

// Without a result, c is left out.
GroupedGemm describe(const Call& call, const GroupedProduct& product, Multiplier multiplier,
                     Input result = {}) {
  const auto& [rows, factor, bias, transposed] = product;
  const at::Tensor& weight = factor.matrices;
  GroupedGemm job{{dtypes_of(rows.x, result.defined() ? result : rows.x), rows.count(),
                   weight.size(transposed ? 1 : 2), rows.x.size(1)}};
  job.gemm.is_invariant = multiplier == Multiplier::kInvariant;
  job.gemm.matrix[kA] = last_matrix(rows.x);
  job.gemm.matrix[kB] = last_matrix(weight, transposed);
  job.gemm.batch_stride[0][kB] = weight.stride(0);
  if (result.defined()) job.gemm.matrix[kC] = last_matrix(result);
  if (bias.defined()) {
    job.gemm.matrix[kBias] = {readable(bias), 0, bias.stride(1)};
    job.gemm.batch_stride[0][kBias] = bias.stride(0);
  }
  describe_groups(job, call, rows);
  return job;
}

// With nothing to multiply, our kernels still check the groups, and write the bias or zeros.
Route route_of_groups(const Call& call, Multiplier multiplier, const GroupedGemm& job,
                      const Fusion& fusion, at::Device device) {
  return job.has_products() && job.gemm.k > 0 ? route_of(call, multiplier, job, fusion, device)
                                              : Route::kUnfused;
}

// With no columns, the kernels only check the offsets and the index, and clear the rows of `result`
// that lie past the last offset.
void check_groups(const Call& call, GroupedGemm job, at::Device device, Input result = {}) {
  job.gemm.n = 0;
  job.gemm.matrix[kC] = result.defined() ? last_matrix(result) : Matrix{};
  call.kernels().run(job, device);
}

at::Tensor multiply_groups_with_aten(const Call& call, const GroupedProduct& product,
                                     const GroupedGemm& job) {
  const auto& [rows, factor, bias, transposed] = product;
  const at::Tensor& weight = factor.matrices;
  const at::Tensor matrices = transposed ? weight.mT() : weight;
  check_groups(call, job, weight.device());
  if (!call.kernels().has_grouped_mm(job, weight.device()))
    return multiply_groups_in_bands(rows, matrices, bias);
  at::Tensor sums = multiply_with_grouped_mm(rows, matrices);
  check_groups(call, job, weight.device(), sums);
  return sums;
}

// Where quantised weights must be expanded, that is a slab of the result's columns at a time, which
// needs no knowledge of the groups.
TensorPair multiply_expanded_groups(const Call& call, const GroupedProduct& product,
                                    Activation activation, bool keeps_preactivation) {
  constexpr int64_t kMaxExpandedBytes = 128 << 20;
  const auto& [rows, weight, bias, transposed] = product;
  const int64_t dim = transposed ? -2 : -1, columns = weight.matrices.size(dim);
  const int64_t slabs =
      ceil_div(weight.matrices.numel() * rows.x.element_size(), kMaxExpandedBytes);
  if (slabs <= 1)
    return multiply_groups(call, {rows, weight.expanded(call), bias, transposed}, activation,
                           keeps_preactivation);
  const at::Tensor sums =
      temporary(call, {rows.count(), columns}, rows.x.scalar_type(), rows.x.device());
  const int64_t most = round_up(ceil_div(columns, slabs), 2 * kScaleUnit);
  for (int64_t first = 0; first < columns; first += most) {
    const int64_t count = smaller(most, columns - first);
    const at::Tensor addend = bias.defined() ? bias.narrow(1, first, count) : bias;
    sums.narrow(1, first, count)
        .copy_(std::get<0>(multiply_groups(
            call, {rows, weight.expanded(call, dim, first, count), addend, transposed})));
  }
  if (activation.is_none() && !keeps_preactivation) return {sums, at::Tensor()};
  Activated activated(call, activation, sums.sym_sizes(), sums, keeps_preactivation);
  if (sums.numel() > 0) activated.activate(sums, columns);
  return activated.finish();
}

}  // namespace

TensorPair multiply_groups(const Call& call, const GroupedProduct& product, Activation activation,
                           bool keeps_preactivation) {
  const auto& [rows, factor, bias, transposed] = product;
  const at::Tensor& weight = factor.matrices;
  const c10::SymInt count = check_grouped_rows(call, rows);
  check_weight(call, rows, weight, transposed);
  const c10::SymInt shape[] = {count, weight.sym_size(transposed ? 1 : 2)};
  if (bias.defined()) {
    check_factor(call, "bias", bias, rows.x);
    check_shape(call, "bias", bias, {weight.sym_size(0), shape[1]}, "[G, N]");
  }
  const Multiplier multiplier = chosen_multiplier(call);
  const at::Device device = rows.x.device();
  std::optional<Route> packed_route;
  if (factor.is_packed() && call.has_data()) {
    packed_route = packed_route_of(call, multiplier, describe(call, product, multiplier),
                                   {factor.packed(), transposed}, device);
    if (!packed_route)
      return multiply_expanded_groups(call, product, activation, keeps_preactivation);
  }
  Activated activated(call, activation, shape, rows.x, keeps_preactivation);
  if (!call.has_data()) return activated.finish();

  const GroupedGemm job = describe(call, product, multiplier, activated.target());
  const bool is_plain =
      (activation.is_none() && !keeps_preactivation) || activated.target().numel() == 0;
  const Fusion fusion = activated.fusion();
  const Route route =
      packed_route ? *packed_route : route_of_groups(call, multiplier, job, fusion, device);
  const auto run = [&](const GroupedGemm& each, bool is_fused = false) {
    if (packed_route)
      return call.kernels().run_packed(each, {product.weight.packed(), product.transposed},
                                       is_fused ? fusion : Fusion{}, device);
    is_fused ? call.kernels().run_fused(each, fusion, device) : call.kernels().run(each, device);
  };
  if (route == Route::kAten) {
    at::Tensor sums = multiply_groups_with_aten(call, product, job);
    if (is_plain) return {std::move(sums), at::Tensor()};
    activated.activate(sums, job.gemm.n);
  } else if (is_plain) {
    run(job);
  } else if (route == Route::kFused) {
    run(job, true);
  } else {
    const at::Tensor sums = activated.room_for_product(false, job.gemm.n);
    run(describe(call, product, multiplier, sums));
    activated.activate(sums, job.gemm.n);
  }
  return activated.finish();
}

void multiply_groups_into_gradient(const Call& call, const GroupedProduct& product,
                                   Activation activation, const ActivationGradient& tensors) {
  const at::Device device = product.rows.x.device();
  const Multiplier multiplier = chosen_multiplier(call);
  const GroupedGemm job = describe(call, product, multiplier);
  if (job.gemm.m == 0 || job.gemm.n == 0) return;
  const Fusion fusion{activation, nullptr, tensors};
  if (!product.weight.is_packed() &&
      route_of_groups(call, multiplier, job, fusion, device) == Route::kFused)
    return call.kernels().run_fused(job, fusion, device);
  const at::Tensor gradient = std::get<0>(multiply_groups(call, product));
  call.kernels().run(ActivationGradientJob{activation, job.gemm.dtypes[kA], job.gemm.m, job.gemm.n,
                                           readable(gradient), tensors},
                     device);
}

// The outer product with a single 1, picked for every row.
at::Tensor sum_group_rows(Input y, Input offsets) {
  const at::Tensor first = offsets.new_zeros({1}).expand_symint({y.sym_size(0)});
  return dispatch<GroupedOuter>(y.new_ones({1, 1}), y, offsets, first, false, "pad").squeeze(1);
}

at::Tensor GroupedMatmul::run(const Call& call, Input x, Input weight, Input offsets,
                              OptionalInput index, OptionalInput bias, bool transposed, Text mode,
                              Text activation, OptionalInput scales, Text format) {
  const Weight factor(call, "weight", weight, scales, format, x);
  const GroupedProduct product{
      {x, offsets, or_absent(index), mode}, factor, or_absent(bias), transposed};
  return std::get<0>(multiply_groups(call, product, parse_activation(call, activation)));
}

TensorPair GroupedMatmulForward::run(const Call& own, Input x, Input weight, Input offsets,
                                     OptionalInput index, OptionalInput bias, bool transposed,
                                     Text mode, Text activation, OptionalInput scales,
                                     Text format) {
  const Call call{kNameOf<GroupedMatmul>, own.backend};
  const Weight factor(call, "weight", weight, scales, format, x);
  const GroupedProduct product{
      {x, offsets, or_absent(index), mode}, factor, or_absent(bias), transposed};
  return multiply_groups(call, product, parse_activation(call, activation), true);
}

at::Tensor GroupedOuter::run(const Call& call, Input x, Input y, Input offsets, OptionalInput index,
                             bool transpose, Text mode) {
  const GroupedRows rows{x, offsets, or_absent(index), mode};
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
  describe_groups(job, call, rows);
  if (route_of_groups(call, multiplier, job, {}, x.device()) == Route::kAten) {
    check_groups(call, job, x.device());
    const bool is_one_kernel = call.kernels().has_grouped_mm(job, x.device());
    result.reset();
    return (is_one_kernel ? sum_outer_products_with_grouped_mm : sum_outer_products_in_bands)(
        rows, y, transpose);
  }
  call.kernels().run(job, x.device());
  return result;
}

}  // namespace gpuops
