#include "ops/index/indexing.h"

namespace gpuops {

IndexMode parse_mode(const Call& call, std::string_view mode) {
  if (mode == "raise") return IndexMode::kRaise;
  if (mode == "strict") return IndexMode::kStrict;
  if (mode == "zero") return IndexMode::kZero;
  TORCH_CHECK(mode == "pad", call, "mode must be 'raise', 'strict', 'zero' or 'pad', not '", mode,
              "'");
  return IndexMode::kPad;
}

void check_index_dtype(const Call& call, const char* name, const at::Tensor& index) {
  TORCH_CHECK(index.scalar_type() == at::kLong || index.scalar_type() == at::kInt, call, name,
              " must be int32 or int64, not ", name_of(index.scalar_type()));
}

int64_t check_index(const Call& call, const at::Tensor& index, const at::Tensor& values,
                    int64_t batch_dims) {
  call.check_operand("index", index, values);
  check_index_dtype(call, "index", index);
  TORCH_CHECK_INDEX(-index.dim() <= batch_dims && batch_dims <= index.dim(), call, "batch_dims ",
                    batch_dims, " is out of range for an index of shape ", index.sym_sizes());
  return batch_dims < 0 ? batch_dims + index.dim() : batch_dims;
}

void check_batches(const Call& call, const Indexing& indexing, const char* name,
                   const at::Tensor& values) {
  TORCH_CHECK(indexing.batch_dims <= indexing.dim, call, "batch_dims must not exceed dim, but is ",
              indexing.batch_dims, " where dim is ", indexing.dim);
  for (int64_t d = 0; d < indexing.batch_dims; ++d) {
    TORCH_SYM_CHECK(values.sym_size(d).sym_eq(indexing.index.sym_size(d)), call, "the first ",
                    indexing.batch_dims, " dimensions must be equal, but ", name, " has shape ",
                    values.sym_sizes(), " and index has shape ", indexing.index.sym_sizes());
  }
}

void check_bound_not_zero(const Call& call, const Indexing& indexing, const c10::SymInt& bound) {
  const bool hopeless = fails_outside(indexing.mode) && TORCH_GUARD_OR_FALSE(bound.sym_eq(0)) &&
                        TORCH_GUARD_OR_FALSE(indexing.index.sym_numel().sym_gt(0));
  TORCH_CHECK_INDEX(!hopeless, call, "dim ", indexing.dim,
                    " has length 0, so every index is out of range, and index has shape ",
                    indexing.index.sym_sizes());
}

void check_unread_indices(const Call& call, const Indexing& indexing, int64_t bound) {
  const at::Tensor& index = indexing.index;
  if (!fails_outside(indexing.mode) || index.numel() == 0) return;
  IndexCheck job{indexing.indices(call, bound), {}};
  for (int64_t d = index.dim() - 1; d >= 0; --d) {
    if (index.stride(d) == 0) continue;
    add_outer_axis<1>(job.axes, {index.size(d), {index.stride(d) * index.element_size()}});
  }
  call.kernels().run(job, index.device());
}

}  // namespace gpuops
