// Derivatives of split, split_equal, concat and vstack.
#include <ATen/ops/real.h>
#include <ATen/ops/zeros_like.h>

#include "ops/copy/pieces.h"
#include "ops/operators.h"
#include "torch_compat/record.h"

namespace gpuops {
namespace {

struct SplitBackward : Rule {
  // A piece that was not used gets zeros of the same kind as the others, which may be DTensors.
  static Gradients backward(Context* context, Gradients pieces) {
    const auto used =
        std::find_if(pieces.begin(), pieces.end(), [](auto& t) { return t.defined(); });
    if (used == pieces.end()) return {at::Tensor()};
    const int64_t dim = context->saved_data["dim"].toInt();
    const auto lengths = saved_sizes(*context, "lengths");
    auto shape = used->sym_sizes().vec();
    for (size_t i = 0; i < pieces.size(); ++i) {
      shape[dim] = lengths[i];
      if (!pieces[i].defined()) pieces[i] = used->new_zeros_symint(shape);
    }
    return {dispatch<Concat>(pieces, dim)};
  }
};

template <class Operator, class Sizes>
Tensors split_by(const Operator& op, const at::Tensor& x, Sizes sizes, int64_t dim) {
  const Tensors pieces = below_autograd(op, x, sizes, dim);
  record<SplitBackward>(x, pieces, [&](Context& context) {
    std::vector<c10::SymInt> lengths;
    for (const at::Tensor& piece : pieces) lengths.push_back(piece.sym_size(dim));
    save_sizes(context, "lengths", lengths);
    context.saved_data["dim"] = c10::maybe_wrap_dim(dim, x.dim());
    context.set_materialize_grads(false);
  });
  if (has_tangent(x)) {
    const Tensors tangents = op(tangent_of(x), sizes, dim);
    for (size_t i = 0; i < pieces.size(); ++i) set_tangent(pieces[i], tangents[i]);
  }
  return pieces;
}

// Stands in the saved ranks for an input that concat skipped.
constexpr int64_t kSkipped = -1;

// Each gradient is a view of the whole one. The engine casts it to its input's dtype.
struct ConcatBackward : Rule {
  static Gradients backward(Context* context, const Gradients& wholes) {
    const at::Tensor& whole = wholes[0];
    const int64_t dim = context->saved_data["dim"].toInt();
    const auto lengths = saved_sizes(*context, "lengths");
    const auto ranks = context->saved_data["ranks"].toIntVector();
    const auto is_complex = context->saved_data["is_complex"].toIntVector();

    Gradients pieces(lengths.size());
    c10::SymInt start = 0;
    for (size_t i = 0; i < pieces.size(); start += lengths[i++]) {
      if (!context->needs_input_grad(i)) continue;
      at::Tensor piece = whole.narrow_symint(dim, start, lengths[i]);
      // Not reshape, which the DTensor of torch 2.11 cannot do to an empty tensor.
      if (ranks[i] == kSkipped) piece = piece.sum().expand({0});
      while (ranks[i] != kSkipped && piece.dim() > ranks[i]) piece = piece.select(0, 0);
      pieces[i] = piece.is_complex() && !is_complex[i] ? at::real(piece) : piece;
    }
    return pieces;
  }
};

void save_pieces(Context& context, at::TensorList pieces, int64_t rank, int64_t dim,
                 bool skips_empty_vectors) {
  std::vector<c10::SymInt> lengths;
  std::vector<int64_t> ranks, is_complex;
  for (const at::Tensor& piece : pieces) {
    const bool skipped = skips_empty_vectors && is_skipped_by_concat(piece);
    lengths.push_back(skipped ? 0 : padded_size(piece, dim, rank));
    ranks.push_back(skipped ? kSkipped : piece.dim());
    is_complex.push_back(piece.is_complex());
  }
  context.saved_data["dim"] = dim;
  save_sizes(context, "lengths", lengths);
  context.saved_data["ranks"] = std::move(ranks);
  context.saved_data["is_complex"] = std::move(is_complex);
}

template <class Join>
at::Tensor join_by(const Join& join, at::TensorList pieces, int64_t dim, bool skips_empty_vectors) {
  at::Tensor whole = below_autograd(join, pieces);
  record<ConcatBackward>(pieces, whole, [&](Context& context) {
    // When every input is skipped, any dim is accepted and the result is a vector.
    const int64_t rank = whole.dim();
    save_pieces(context, pieces, rank, rank == 1 ? 0 : c10::maybe_wrap_dim(dim, rank),
                skips_empty_vectors);
  });
  if (std::any_of(pieces.begin(), pieces.end(), has_tangent)) {
    Tensors tangents;
    for (const at::Tensor& piece : pieces) {
      tangents.push_back(has_tangent(piece) ? tangent_of(piece) : at::zeros_like(piece));
    }
    set_tangent(whole, join(tangents));
  }
  return whole;
}

}  // namespace

Tensors Split::differentiate(Input x, c10::SymIntArrayRef sizes, int64_t dim) {
  return split_by(dispatch<Split>, x, sizes, dim);
}

Tensors SplitEqual::differentiate(Input x, int64_t count, int64_t dim) {
  return split_by(dispatch<SplitEqual>, x, count, dim);
}

at::Tensor Concat::differentiate(at::TensorList tensors, int64_t dim) {
  const auto join = [dim](at::TensorList pieces) { return dispatch<Concat>(pieces, dim); };
  return join_by(join, tensors, dim, true);
}

at::Tensor Vstack::differentiate(at::TensorList tensors) {
  return join_by(dispatch<Vstack>, tensors, 0, false);
}

}  // namespace gpuops
