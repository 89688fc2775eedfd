#include "ops/copy/pieces.h"
#include "ops/operators.h"

namespace gpuops {
namespace {

// Checks the list, and returns the dtype that its tensors promote to.
at::ScalarType check_pieces(const Call& call, at::TensorList tensors) {
  TORCH_CHECK(static_cast<int64_t>(tensors.size()) <= kMaxTensors, call, "one call takes at most ",
              kMaxTensors, " tensors, not ", tensors.size());
  at::ScalarType dtype = at::ScalarType::Undefined;
  for (const at::Tensor& tensor : tensors) {
    call.check_operand("every input", tensor, tensors[0]);
    const at::ScalarType own = tensor.scalar_type();
    if (own == dtype) continue;
    try {
      dtype = dtype == at::ScalarType::Undefined ? own : c10::promoteTypes(dtype, own);
    } catch (const c10::Error&) {
      TORCH_CHECK(false, call, "dtypes must promote to a common one, but ", name_of(dtype), " and ",
                  name_of(own), " do not");
    }
  }
  return dtype;
}

// How an operator reads the shapes of its inputs.
struct Joining {
  size_t model;        // the input that the others must match
  int64_t least_rank;  // shorter shapes get leading 1s
  bool skips_empty_vectors;
};

// Symbolic arithmetic is slow for thousands of inputs, so the usual input is passed without it.
// `dim` is negative if it is one of the leading 1s.
bool add_if_like_model(int64_t& total, at::IntArrayRef sizes, at::IntArrayRef model, int64_t dim) {
  if (sizes.size() != model.size()) return false;
  for (int64_t d = 0; d < static_cast<int64_t>(sizes.size()); ++d) {
    if (d != dim && sizes[d] != model[d]) return false;
  }
  const int64_t length = dim < 0 ? 1 : sizes[dim];
  if (length > std::numeric_limits<int64_t>::max() - total) return false;
  total += length;
  return true;
}

Shape joined_shape(const Call& call, at::TensorList tensors, int64_t dim, const Joining& joining) {
  const at::Tensor& model = tensors[joining.model];
  const int64_t rank = std::max(model.dim(), joining.least_rank);
  Shape shape;
  for (int64_t d = 0; d < rank; ++d) shape.push_back(d == dim ? 0 : padded_size(model, d, rank));
  const auto add_length = [&](const c10::SymInt& length) {
    TORCH_CHECK(!sum_overflows(shape[dim], length), call, "the lengths of dim ", dim,
                " add up to more than 2^63");
    shape[dim] += length;
  };

  int64_t plain_length = 0;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const at::Tensor& tensor = tensors[i];
    if (call.has_data() &&
        add_if_like_model(plain_length, tensor.sizes(), model.sizes(), dim - (rank - model.dim())))
      continue;
    if (joining.skips_empty_vectors && is_skipped_by_concat(tensor)) continue;
    const auto mismatch = [&] {
      return c10::str(call, "shapes must match except in dim ", dim, ", but tensor ", joining.model,
                      " has shape ", model.sym_sizes(), " and tensor ", i, " has shape ",
                      tensor.sym_sizes());
    };
    TORCH_CHECK(std::max(tensor.dim(), joining.least_rank) == rank, mismatch());
    for (int64_t d = 0; d < rank; ++d) {
      const c10::SymInt size = padded_size(tensor, d, rank);
      if (d == dim) {
        add_length(size);
      } else {
        TORCH_SYM_CHECK(size.sym_eq(shape[d]), mismatch());
      }
    }
  }
  add_length(plain_length);
  return shape;
}

at::Tensor join(const Call& call, at::TensorList tensors, const Shape& shape, at::ScalarType dtype,
                int64_t dim) {
  at::Tensor whole = call.result(shape, dtype, tensors[0].device(), shared_memory_format(tensors));
  if (!call.has_data()) return whole;

  std::vector<at::Tensor> converted;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].scalar_type() == dtype) continue;
    if (converted.empty()) converted = tensors.vec();
    converted[i] = tensors[i].to(dtype);
  }
  copy_pieces(call, CopyDirection::kConcat, whole, converted.empty() ? tensors : converted, dim);
  return whole;
}

}  // namespace

at::Tensor Concat::run(const Call& call, at::TensorList tensors, int64_t dim) {
  // torch.cat raises ValueError here, and torch.vstack RuntimeError.
  TORCH_CHECK_VALUE(!tensors.empty(), call, "needs at least one tensor, but the list is empty");
  const at::ScalarType dtype = check_pieces(call, tensors);
  for (size_t i = 0; i < tensors.size(); ++i) {
    TORCH_CHECK(tensors[i].dim() > 0, call,
                "every input must have at least one dimension, but tensor ", i, " is a scalar");
  }
  const auto model = std::find_if_not(tensors.begin(), tensors.end(), is_skipped_by_concat);
  if (model == tensors.end()) return call.result({c10::SymInt(0)}, dtype, tensors[0].device());

  dim = call.wrap_dim(dim, model->dim());
  const Joining joining{static_cast<size_t>(model - tensors.begin()), 1, true};
  return join(call, tensors, joined_shape(call, tensors, dim, joining), dtype, dim);
}

at::Tensor Vstack::run(const Call& call, at::TensorList tensors) {
  TORCH_CHECK(!tensors.empty(), call, "needs at least one tensor, but the list is empty");
  const at::ScalarType dtype = check_pieces(call, tensors);
  return join(call, tensors, joined_shape(call, tensors, 0, {0, 2, false}), dtype, 0);
}

}  // namespace gpuops
