#include "ops/copy/pieces.h"

namespace gpuops {
namespace {

bool is_known_empty(const at::Tensor& tensor) {
  return TORCH_GUARD_OR_FALSE(tensor.sym_numel().sym_eq(0));
}

// ATen's test behind suggest_memory_format, which itself fails on sizes that come from data.
bool has_channels_last_order(const at::Tensor& tensor) {
  const auto sizes = tensor.sym_sizes(), strides = tensor.sym_strides();
  if (TORCH_GUARD_OR_FALSE(strides[1].sym_eq(0))) return false;
  int64_t inner = 1;
  for (int64_t d = tensor.dim() - 1; d >= 1; --d) {
    const int64_t outer = d == 1 ? 0 : d;
    const c10::SymInt reach = strides[inner] * sizes[inner];
    // With one channel and one pixel, strides cannot tell the two layouts apart.
    if (outer == 0 && TORCH_GUARD_OR_FALSE(reach.sym_eq(strides[1]))) return false;
    if (TORCH_GUARD_OR_FALSE(strides[outer].sym_lt(reach))) return false;
    if (!TORCH_GUARD_OR_FALSE(strides[outer].sym_ge(reach)) &&
        !TORCH_GUARD_OR_FALSE(strides[outer].sym_ge(strides[inner]))) {
      return false;
    }
    inner = outer;
  }
  return true;
}

}  // namespace

at::MemoryFormat shared_memory_format(at::TensorList tensors) {
  const int64_t rank = tensors[0].dim();
  if (rank != 4 && rank != 5) return at::MemoryFormat::Contiguous;
  bool any_filled = false;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.dim() != rank) return at::MemoryFormat::Contiguous;
    const bool empty = is_known_empty(tensor);
    const bool channels_last = empty ? TORCH_GUARD_OR_FALSE(tensor.sym_stride(1).sym_eq(1))
                                     : has_channels_last_order(tensor);
    if (!channels_last) return at::MemoryFormat::Contiguous;
    any_filled |= !empty;
  }
  if (!any_filled) return at::MemoryFormat::Contiguous;
  return rank == 4 ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::ChannelsLast3d;
}

void copy_pieces(const Call& call, CopyDirection direction, const at::Tensor& whole,
                 at::TensorList pieces, int64_t dim) {
  if (whole.numel() == 0) return;
  const bool splits = direction == CopyDirection::kSplit;
  CopyJob job{direction,
              whole.element_size(),
              splits ? readable(whole) : writable(whole),
              whole.sizes().data(),
              whole.strides().data(),
              static_cast<int>(whole.dim()),
              static_cast<int>(dim),
              {}};
  job.pieces.reserve(pieces.size());
  for (const at::Tensor& piece : pieces) {
    if (piece.numel() == 0) continue;
    const int rank = static_cast<int>(piece.dim()), own_dim = job.axis - (job.rank - rank);
    job.pieces.push_back({splits ? writable(piece) : readable(piece),
                          own_dim < 0 ? 1 : piece.sizes()[own_dim], piece.strides().data(), rank});
  }
  call.kernels().run(job, whole.device());
}

}  // namespace gpuops
