// Derivatives of gather and scatter_sum, which are each other's backward.
#include "torch_compat/record.h"

namespace gpuops::autograd {
namespace {

// Both operators count `dim` among the dimensions of the tensor that is indexed.
void save_indexing(Context& context, const at::Tensor& indexed, const at::Tensor& index,
                   int64_t dim, int64_t batch_dims, std::string_view mode) {
  context.save_for_backward({index});
  context.saved_data["size"] = indexed.sym_size(dim);
  context.saved_data["dim"] = dim;
  context.saved_data["batch_dims"] = batch_dims;
  context.saved_data["mode"] = std::string(mode);
}

struct GatherBackward : Rule {
  static Gradients backward(Context* context, const Gradients& gradients) {
    auto& saved = context->saved_data;
    return {dispatch::scatter_sum(gradients[0], context->get_saved_variables()[0],
                                  saved["size"].toSymInt(), saved["dim"].toInt(),
                                  saved["batch_dims"].toInt(), saved["mode"].toStringView())};
  }
};

struct ScatterSumBackward : Rule {
  static Gradients backward(Context* context, const Gradients& gradients) {
    auto& saved = context->saved_data;
    return {dispatch::gather(gradients[0], context->get_saved_variables()[0], saved["dim"].toInt(),
                             saved["batch_dims"].toInt(), saved["mode"].toStringView())};
  }
};

at::Tensor gather(const at::Tensor& x, const at::Tensor& index, int64_t dim, int64_t batch_dims,
                  std::string_view mode) {
  at::Tensor result = below_autograd(dispatch::gather, x, index, dim, batch_dims, mode);
  record<GatherBackward>(x, result, [&](Context& context) {
    save_indexing(context, x, index, dim, batch_dims, mode);
  });
  if (has_tangent(x)) {
    set_tangent(result, dispatch::gather(tangent_of(x), index, dim, batch_dims, mode));
  }
  return result;
}

at::Tensor scatter_sum(const at::Tensor& src, const at::Tensor& index, c10::SymInt size,
                       int64_t dim, int64_t batch_dims, std::string_view mode) {
  at::Tensor result =
      below_autograd(dispatch::scatter_sum, src, index, size, dim, batch_dims, mode);
  record<ScatterSumBackward>(src, result, [&](Context& context) {
    save_indexing(context, result, index, dim, batch_dims, mode);
  });
  if (has_tangent(src)) {
    set_tangent(result, dispatch::scatter_sum(tangent_of(src), index, size, dim, batch_dims, mode));
  }
  return result;
}

}  // namespace

TORCH_LIBRARY_IMPL(gpuops, Autograd, library) {
  library.impl("gather", gather);
  library.impl("scatter_sum", scatter_sum);
}

}  // namespace gpuops::autograd
