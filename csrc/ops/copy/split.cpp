#include "ops/copy/pieces.h"
#include "ops/operators.h"
#include "ops/out/out_tensors.h"

namespace gpuops {
namespace {

int64_t check_whole(const Call& call, const at::Tensor& x, int64_t dim, int64_t count) {
  call.check_operand("x", x, x);
  TORCH_CHECK(x.dim() > 0, call, "x must have at least one dimension, but is a scalar");
  TORCH_CHECK(count >= 1 && count <= kMaxTensors, call, "one call makes 1 to ", kMaxTensors,
              " pieces, not ", count);
  return call.wrap_dim(dim, x.dim());
}

// `sizes`, with a -1 replaced by what the others leave.
Shape resolve_sizes(const Call& call, const at::Tensor& x, c10::SymIntArrayRef sizes, int64_t dim) {
  Shape lengths(sizes.begin(), sizes.end());
  c10::SymInt* rest = nullptr;
  c10::SymInt total = 0;
  for (c10::SymInt& length : lengths) {
    if (TORCH_GUARD_OR_FALSE(length.sym_eq(-1))) {
      TORCH_CHECK(!rest, call, "only one size may be -1, but sizes are ", sizes);
      rest = &length;
      continue;
    }
    TORCH_SYM_CHECK(length.sym_ge(0), call, "sizes must be 0 or more, or -1 for the rest, but are ",
                    sizes);
    TORCH_CHECK(!sum_overflows(total, length), call, "sizes ", sizes, " add up to more than 2^63");
    total += length;
  }
  const c10::SymInt whole = x.sym_size(dim);
  TORCH_SYM_CHECK(rest ? total.sym_le(whole) : total.sym_eq(whole), call, "sizes ", sizes,
                  " add up to ", rest ? "at least " : "", total, ", but dim ", dim, " of shape ",
                  x.sym_sizes(), " has length ", whole);
  if (rest) *rest = whole - total;
  return lengths;
}

std::vector<at::Tensor> cut(const Call& call, const at::Tensor& x, const Shape& lengths,
                            int64_t dim) {
  if (call.out_tensors) call.out_tensors->check_count(call, lengths.size());
  const at::MemoryFormat format = shared_memory_format(x);
  Shape shape(x.sym_sizes().begin(), x.sym_sizes().end());
  std::vector<at::Tensor> pieces;
  pieces.reserve(lengths.size());
  for (const c10::SymInt& length : lengths) {
    shape[dim] = length;
    pieces.push_back(call.result(shape, x.scalar_type(), x.device(), format));
  }
  if (call.has_data()) copy_pieces(call, CopyDirection::kSplit, x, pieces, dim);
  return pieces;
}

}  // namespace

Tensors Split::run(const Call& call, Input x, c10::SymIntArrayRef sizes, int64_t dim) {
  dim = check_whole(call, x, dim, static_cast<int64_t>(sizes.size()));
  return cut(call, x, resolve_sizes(call, x, sizes, dim), dim);
}

Tensors SplitEqual::run(const Call& call, Input x, int64_t count, int64_t dim) {
  dim = check_whole(call, x, dim, count);
  const c10::SymInt whole = x.sym_size(dim);
  TORCH_SYM_CHECK((whole % count).sym_eq(0), call, "dim ", dim, " of shape ", x.sym_sizes(),
                  " has length ", whole, ", which does not divide into ", count, " equal pieces");
  return cut(call, x, Shape(count, whole / count), dim);
}

}  // namespace gpuops
