// What split, concat and vstack share.
#pragma once

#include "ops/call.h"
#include "plan/copy/copy.h"

namespace gpuops {

// Channels-last if every tensor is, else contiguous. A size that comes from data cannot be
// branched on, so the answer never depends on whether one tensor of several is empty.
at::MemoryFormat shared_memory_format(at::TensorList tensors);

// torch.cat passes over a 1-D tensor of length 0, whatever the other shapes are.
inline bool is_skipped_by_concat(const at::Tensor& tensor) {
  return tensor.dim() == 1 && TORCH_GUARD_OR_FALSE(tensor.sym_size(0).sym_eq(0));
}

// The length at `dim` of `piece`, seen with leading 1s up to `rank` dimensions.
inline c10::SymInt padded_size(const at::Tensor& piece, int64_t dim, int64_t rank) {
  const int64_t own_dim = dim - (rank - piece.dim());
  return own_dim < 0 ? c10::SymInt(1) : piece.sym_size(own_dim);
}

// For lengths that are 0 or more.
inline bool sum_overflows(const c10::SymInt& a, const c10::SymInt& b) {
  const auto known_a = a.maybe_as_int(), known_b = b.maybe_as_int();
  return known_a && known_b && *known_b > std::numeric_limits<int64_t>::max() - *known_a;
}

void copy_pieces(const Call& call, CopyDirection direction, const at::Tensor& whole,
                 at::TensorList pieces, int64_t dim);

}  // namespace gpuops
