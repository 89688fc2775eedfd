// Derivatives of gather and scatter_sum, which are each other's backward.
#include "ops/operators.h"
#include "torch_compat/record.h"

namespace gpuops {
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
    return {dispatch<ScatterSum>(gradients[0], context->get_saved_variables()[0],
                                 saved["size"].toSymInt(), saved["dim"].toInt(),
                                 saved["batch_dims"].toInt(), saved["mode"].toStringView())};
  }
};

struct PaddedGatherBackward : Rule {
  static Gradients backward(Context* context, const Gradients& gradients) {
    auto& saved = context->saved_data;
    const at::Tensor index = context->get_saved_variables()[0];
    const at::Tensor unpadded = index.masked_fill(index == saved["padding"].toInt(), -1);
    return {dispatch<ScatterSum>(gradients[0], unpadded, saved["size"].toSymInt(), 0, 0, "pad")};
  }
};

struct ScatterSumBackward : Rule {
  static Gradients backward(Context* context, const Gradients& gradients) {
    auto& saved = context->saved_data;
    return {dispatch<Gather>(gradients[0], context->get_saved_variables()[0], saved["dim"].toInt(),
                             saved["batch_dims"].toInt(), saved["mode"].toStringView())};
  }
};

}  // namespace

at::Tensor Gather::differentiate(Input x, Input index, int64_t dim, int64_t batch_dims, Text mode) {
  at::Tensor result = below_autograd(dispatch<Gather>, x, index, dim, batch_dims, mode);
  record<GatherBackward>(x, result, [&](Context& context) {
    save_indexing(context, x, index, dim, batch_dims, mode);
  });
  if (has_tangent(x)) {
    set_tangent(result, dispatch<Gather>(tangent_of(x), index, dim, batch_dims, mode));
  }
  return result;
}

at::Tensor PaddedGather::differentiate(Input x, Input index, int64_t padding_index) {
  at::Tensor result = below_autograd(dispatch<PaddedGather>, x, index, padding_index);
  record<PaddedGatherBackward>(x, result, [&](Context& context) {
    context.save_for_backward({index});
    context.saved_data["size"] = x.sym_size(0);
    context.saved_data["padding"] = padding_index;
  });
  // As in PyTorch, the tangent keeps that row.
  if (has_tangent(x))
    set_tangent(result, dispatch<PaddedGather>(tangent_of(x), index, padding_index));
  return result;
}

at::Tensor ScatterSum::differentiate(Input src, Input index, c10::SymInt size, int64_t dim,
                                     int64_t batch_dims, Text mode) {
  at::Tensor result = below_autograd(dispatch<ScatterSum>, src, index, size, dim, batch_dims, mode);
  record<ScatterSumBackward>(src, result, [&](Context& context) {
    save_indexing(context, result, index, dim, batch_dims, mode);
  });
  if (has_tangent(src)) {
    set_tangent(result, dispatch<ScatterSum>(tangent_of(src), index, size, dim, batch_dims, mode));
  }
  return result;
}

}  // namespace gpuops
