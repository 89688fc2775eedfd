// Derivatives of embedding_bags.
#include "ops/decomposed.h"
#include "ops/operators.h"

namespace gpuops {
namespace {

struct EmbeddingBagsRule : Rule {
  static Gradients backward(Context* context, const Gradients& gradients) {
    const Gradients saved = context->get_saved_variables();
    const at::Tensor &offsets = saved[0], &index = saved[1], &weights = saved[2];
    const Text reduce = context->saved_data["reduce"].toStringView();
    std::vector<c10::SymInt> rows = saved_sizes(*context, "rows");
    const size_t count = rows.size();
    bool wants_a_table = false;
    for (size_t f = 0; f < count; ++f) {
      wants_a_table |= context->needs_input_grad(f);
      if (!context->needs_input_grad(f)) rows[f] = 0;
    }
    Gradients found(count);
    if (wants_a_table) {
      found = dispatch<EmbeddingBagsBackward>(gradients[0], rows, saved_sizes(*context, "widths"),
                                              offsets, index, if_present(weights), reduce,
                                              context->saved_data["sparse"].toBool());
    }
    for (size_t f = 0; f < count; ++f) {
      if (!context->needs_input_grad(f)) found[f] = at::Tensor();
    }
    found.emplace_back();
    if (context->needs_input_grad(count)) {
      const at::TensorList tables = at::TensorList(saved).slice(3);
      found.back() = dispatch<EmbeddingBagsDot>(gradients[0], tables, offsets, index, reduce)
                         .to(weights.dtype());
    }
    return found;
  }
};

}  // namespace

at::Tensor EmbeddingBags::differentiate(at::TensorList tables, Input offsets, Input index,
                                        OptionalInput weights, Text reduce, bool sparse) {
  if (any_tensor(has_tangent, tables, weights))
    return decomposed<EmbeddingBags>(tables, offsets, index, weights, reduce, sparse);
  at::Tensor result =
      below_autograd(dispatch<EmbeddingBags>, tables, offsets, index, weights, reduce, sparse);
  if (!at::GradMode::is_enabled()) return result;
  Tensors inputs = tables.vec();
  inputs.push_back(or_absent(weights));
  record<EmbeddingBagsRule>(inputs, result, [&](Context& context) {
    Tensors saved{offsets, index, inputs.back()};
    if (needs_gradient(inputs.back())) saved.insert(saved.end(), tables.begin(), tables.end());
    context.save_for_backward(saved);
    std::vector<c10::SymInt> rows, widths;
    for (const at::Tensor& table : tables)
      rows.push_back(table.sym_size(0)), widths.push_back(table.sym_size(1));
    save_sizes(context, "rows", rows), save_sizes(context, "widths", widths);
    context.saved_data["reduce"] = std::string(reduce);
    context.saved_data["sparse"] = sparse;
  });
  return result;
}

Tensors EmbeddingBagsBackward::differentiate(Input gradient, c10::SymIntArrayRef rows,
                                             c10::SymIntArrayRef widths, Input offsets, Input index,
                                             OptionalInput weights, Text reduce, bool sparse) {
  return differentiate_decomposed<EmbeddingBagsBackward>(gradient, rows, widths, offsets, index,
                                                         weights, reduce, sparse);
}

at::Tensor EmbeddingBagsDot::differentiate(Input gradient, at::TensorList tables, Input offsets,
                                           Input index, Text reduce) {
  return differentiate_decomposed<EmbeddingBagsDot>(gradient, tables, offsets, index, reduce);
}

}  // namespace gpuops
