#include "ops/index/indexing.h"
#include "ops/operators.h"

namespace gpuops {
namespace {

GatherJob describe(const at::Tensor& x, const Indexing& indexing, const at::Tensor& result) {
  const at::Tensor& index = indexing.index;
  const int64_t bytes = x.element_size(), dim = indexing.dim, picking = indexing.picking_dims();
  GatherJob job{readable(x),
                writable(result),
                indexing.indices(IndexUser::kGather, x.size(dim)),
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

at::Tensor gather(const Call& call, const at::Tensor& x, const at::Tensor& index, int64_t dim,
                  int64_t batch_dims, std::string_view mode) {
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
    check_unread_indices(call, indexing, IndexUser::kGather, x.size(indexing.dim));
  } else {
    call.kernels().gather(describe(x, indexing, result), x.device());
  }
  return result;
}

}  // namespace gpuops
