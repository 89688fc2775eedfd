#include "ops/index/indexing.h"
#include "ops/operators.h"
#include "plan/index/sort.h"
#include "torch_compat/record.h"

namespace gpuops {

TensorPair SortIndex::run(const Call& call, Input index, c10::SymInt size, Text mode) {
  check_index(call, index, index, 0);
  TORCH_SYM_CHECK(size.sym_ge(0), call, "size must be 0 or more, not ", size);
  const IndexMode parsed = parse_mode(call, mode);
  check_bound_not_zero(call, {index, parsed, 0, 0}, size);
  const c10::SymInt count = index.sym_numel();
  const bool is_int64 = index.scalar_type() == at::kLong;
  TORCH_CHECK(is_int64 || count.maybe_as_int().value_or(0) < kInt32Bound, call,
              "an int32 index must have under 2^31 entries, but has ", count);
  call.check_bytes({size}, index.scalar_type());
  TORCH_CHECK(!call.has_data() || index.is_cpu() || (count < kInt32Bound && size < kInt32Bound),
              call, "a GPU sorts under 2^31 indices into under 2^31 groups, but this call has ",
              count, " and ", size);
  at::Tensor order = call.result({count}, index.scalar_type(), index.device());
  at::Tensor offsets = call.result({size}, index.scalar_type(), index.device());
  if (call.has_data()) {
    const at::Tensor flat = index.dim() == 1 ? index : index.reshape(-1);
    call.kernels().run(
        SortJob{Indexing{flat, parsed, 0, 0}.indices(call, offsets.size(0)), flat.size(0),
                flat.stride(0) * flat.element_size(), writable(order), writable(offsets), is_int64},
        index.device());
  }
  return {std::move(order), std::move(offsets)};
}

TensorPair SortIndex::differentiate(Input index, c10::SymInt size, Text mode) {
  return below_autograd(dispatch<SortIndex>, index, size, mode);
}

}  // namespace gpuops
