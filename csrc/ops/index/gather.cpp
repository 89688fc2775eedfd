#include "plan/index/gather.h"

#include "ops/index/indexing.h"
#include "ops/operators.h"

namespace gpuops {
namespace {

GatherJob describe(const Call& call, const at::Tensor& x, const Indexing& indexing,
                   const at::Tensor& result) {
  const at::Tensor& index = indexing.index;
  const int64_t bytes = x.element_size(), dim = indexing.dim, picking = indexing.picking_dims();
  GatherJob job{readable(x),
                writable(result),
                indexing.indices(call, x.size(dim)),
                x.stride(dim) * bytes,
                bytes,
                {}};
  job.axes.reserve(result.dim());
  for (int64_t d = result.dim() - 1; d >= 0; --d) {
    int64_t in_x = 0, in_index = 0;
    if (d < dim) {
      in_x = x.stride(d);
      if (d < indexing.batch_dims) in_index = index.stride(d);
    } else if (d < dim + picking) {
      in_index = index.stride(d - dim + indexing.batch_dims);
    } else {
      in_x = x.stride(d - picking + 1);
    }
    job.axes.push_back({result.size(d),
                        {in_x * bytes, in_index * index.element_size(), result.stride(d) * bytes}});
  }
  simplify(job);
  return job;
}

}  // namespace

at::Tensor Gather::run(const Call& call, Input x, Input index, int64_t dim, int64_t batch_dims,
                       Text mode) {
  call.check_operand("x", x, x);
  const Indexing indexing{index, parse_mode(call, mode), check_index(call, index, x, batch_dims),
                          call.wrap_dim(dim, x.dim())};
  check_batches(call, indexing, "x", x);
  check_bound_not_zero(call, indexing, x.sym_size(indexing.dim));

  const auto in_x = x.sym_sizes(), in_index = index.sym_sizes();
  Shape shape(in_x.begin(), in_x.begin() + indexing.dim);
  shape.append(in_index.begin() + indexing.batch_dims, in_index.end());
  shape.append(in_x.begin() + indexing.dim + 1, in_x.end());
  at::Tensor result = call.result(shape, x.scalar_type(), x.device());
  if (!call.has_data()) return result;

  if (result.numel() == 0) {
    check_unread_indices(call, indexing, x.size(indexing.dim));
  } else {
    call.kernels().run(describe(call, x, indexing, result), x.device());
  }
  return result;
}

at::Tensor PaddedGather::run(const Call& call, Input x, Input index, int64_t) {
  return Gather::run({"gather", call.backend}, x, index, 0, 0, "strict");
}

}  // namespace gpuops
