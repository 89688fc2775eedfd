#include "ops/index/indexing.h"
#include "ops/operators.h"
#include "plan/reduce/scatter.h"

namespace gpuops {
namespace {

ScatterJob describe_sums(const Call& call, const at::Tensor& src, const Indexing& indexing,
                         const at::Tensor& result) {
  const at::Tensor& index = indexing.index;
  const int64_t dim = indexing.dim, first_inner = dim + indexing.picking_dims();
  ScatterJob job{*dtype_of(c10::toRealValueType(src.scalar_type())),
                 readable(src),
                 writable(result),
                 indexing.indices(call, result.size(dim)),
                 1,
                 {},
                 {},
                 {}};
  if (src.is_complex()) job.inner.push_back({2, {bytes_of(job.dtype)}});
  for (int64_t d = src.dim() - 1; d >= 0; --d) {
    const int64_t size = src.size(d), stride = src.stride(d) * src.element_size();
    if (d >= first_inner) {
      add_outer_axis<1>(job.inner, {size, {stride}});
    } else if (d < dim && d >= indexing.batch_dims) {
      add_outer_axis<1>(job.outer, {size, {stride}});
    } else {
      const int64_t in_index = index.stride(d < dim ? d : d - dim + indexing.batch_dims);
      add_outer_axis<2>(job.positions, {size, {stride, in_index * index.element_size()}});
      if (d < dim) job.batches *= size;
    }
  }
  return job;
}

void sum_into(const Call& call, const at::Tensor& src, const Indexing& indexing,
              const at::Tensor& result) {
  const ScatterJob job = describe_sums(call, src, indexing, result);
  if (std::max({job.positions.size(), job.outer.size(), job.inner.size()}) <= kMaxScatterAxes) {
    call.kernels().run(job, src.device());
    return;
  }
  const at::Tensor index = indexing.index.contiguous();
  sum_into(call, src.contiguous(), {index, indexing.mode, indexing.batch_dims, indexing.dim},
           result);
}

}  // namespace

at::Tensor ScatterSum::run(const Call& call, Input src, Input index, c10::SymInt size, int64_t dim,
                           int64_t batch_dims, Text mode) {
  call.check_operand("src", src, src);
  TORCH_CHECK(dtype_of(c10::toRealValueType(src.scalar_type())), call,
              "src must be float16, bfloat16, float32, float64, complex, int32 or int64, not ",
              name_of(src.scalar_type()));
  TORCH_SYM_CHECK(size.sym_ge(0), call, "size must be 0 or more, not ", size);
  batch_dims = check_index(call, index, src, batch_dims);
  const int64_t picking = index.dim() - batch_dims;
  TORCH_CHECK(src.dim() >= index.dim(), call,
              "src must have every dimension of index, but has shape ", src.sym_sizes(),
              " where index has shape ", index.sym_sizes());
  const Indexing indexing{index, parse_mode(call, mode), batch_dims,
                          call.wrap_dim(dim, src.dim() - picking + 1)};
  check_batches(call, indexing, "src", src);
  const auto in_src = src.sym_sizes(), picked = index.sym_sizes().slice(batch_dims);
  for (int64_t d = 0; d < picking; ++d) {
    TORCH_SYM_CHECK(in_src[indexing.dim + d].sym_eq(picked[d]), call, "from dim ", indexing.dim,
                    " on, src must have the index's lengths ", picked, ", but has shape ", in_src);
  }
  check_bound_not_zero(call, indexing, size);

  Shape shape(in_src.begin(), in_src.begin() + indexing.dim);
  shape.push_back(size);
  shape.append(in_src.begin() + indexing.dim + picking, in_src.end());
  if (call.has_data() && !src.is_cpu() && src.numel() > 0) {
    call.check_bytes(shape, src.scalar_type());
    const int64_t batches = c10::multiply_integers(index.sizes().slice(0, batch_dims));
    TORCH_CHECK(index.numel() < kInt32Bound && size <= (kInt32Bound - 1) / batches, call,
                "a GPU takes under 2^31 indices and under 2^31 result rows, but this call has ",
                index.numel(), " indices, and ", batches, " times ", size, " rows");
  }
  at::Tensor result = call.result(shape, src.scalar_type(), src.device());
  if (!call.has_data()) return result;

  if (result.numel() == 0) {
    check_unread_indices(call, indexing, size.expect_int());
  } else if (src.numel() == 0) {
    result.zero_();
  } else {
    sum_into(call, src, indexing, result);
  }
  return result;
}

}  // namespace gpuops
