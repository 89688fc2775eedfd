// Derivatives of the operators on edges. A sum's are a sum along the reversed edges and a dot
// product, and a dot product's are two sums. So no order of them stores a row for each edge.
#include "ops/decomposed.h"
#include "ops/operators.h"
#include "ops/reduce/segments.h"

namespace gpuops {
namespace {

// The sources or the targets, and their sort if it is known.
struct Ends {
  std::optional<at::Tensor> nodes, offsets, order;

  // They are saved as three tensors in a row.
  Ends(const Gradients& saved, int first)
      : nodes(if_present(saved[first])),
        offsets(if_present(saved[first + 1])),
        order(if_present(saved[first + 2])) {}
};

at::Tensor sum_along(Input x, const Ends& from, const Ends& to, OptionalInput weights,
                     const c10::SymInt& size) {
  return std::get<0>(dispatch<EdgeReduce>(x, from.nodes, *to.nodes, weights, size, "sum",
                                          to.offsets, to.order, from.offsets, from.order));
}

// Each row over the length of its group, which stays an integer until it divides.
at::Tensor divided(Input rows, Input offsets) {
  std::vector<c10::SymInt> column(rows.dim(), 1);
  column[0] = rows.sym_size(0);
  const at::Tensor counts =
      offsets.diff(1, 0, offsets.new_zeros({1})).clamp_min(1).view_symint(column);
  const at::ScalarType dtype = rows.scalar_type();
  return rows.element_size() > 2 ? rows / counts : (rows / counts.to(at::kFloat)).to(dtype);
}

class EdgeGradients {
 public:
  explicit EdgeGradients(Context* context)
      : saved_(context->get_saved_variables()),
        x_(saved_[0]),
        weights_(if_present(saved_[1])),
        sources_(saved_, 2),
        targets_(saved_, 5),
        reduce_(context->saved_data["reduce"].toStringView()),
        rows_(context->saved_data["rows"].toSymInt()),
        wants_x_(context->needs_input_grad(0)),
        wants_weights_(context->needs_input_grad(1)) {}

  Gradients from(Input gradient) {
    if (is_scatter_extreme(reduce_)) return of_extreme(gradient);
    return of_sum(reduce_ == "mean" ? divided(gradient, saved_.back()) : gradient);
  }

 private:
  Gradients of_sum(Input gradient) const {
    if (!sources_.nodes) return {dispatch<Gather>(gradient, *targets_.nodes, 0, 0, "strict"), {}};
    at::Tensor grad_x, grad_weights;
    if (wants_x_) grad_x = sum_along(gradient, targets_, sources_, weights_, rows_);
    if (wants_weights_) {
      grad_weights =
          dispatch<EdgeDot>(x_, gradient, *sources_.nodes, *targets_.nodes, weights_->dim(),
                            weights_->dtype() == at::kFloat, *targets_.offsets, targets_.order,
                            sources_.offsets, sources_.order);
    }
    return {grad_x, grad_weights};
  }

  Gradients of_extreme(Input gradient) {
    const auto sorted = [](OptionalInput nodes, OptionalInput order) -> std::optional<at::Tensor> {
      if (!nodes || !order) return nodes ? nodes : order;
      return dispatch<Gather>(*nodes, *order, 0, 0, "strict");
    };
    if (sources_.nodes && !sources_.offsets && wants_x_)
      std::tie(sources_.order, sources_.offsets) =
          dispatch<SortIndex>(*sources_.nodes, rows_, "strict");
    const auto [grad_x, grad_weights] = dispatch<GatherReduceBackward>(
        gradient, x_, *targets_.offsets, sorted(sources_.nodes, targets_.order), weights_, reduce_,
        "strict", targets_.order, sources_.offsets, sorted(targets_.nodes, sources_.order),
        sources_.order, rows_, wants_x_ + 2 * wants_weights_);
    return {wants_x_ ? grad_x : at::Tensor(), wants_weights_ ? grad_weights : at::Tensor()};
  }

  const Gradients saved_;
  const at::Tensor x_;
  const std::optional<at::Tensor> weights_;
  Ends sources_, targets_;
  const Text reduce_;
  const c10::SymInt rows_;
  const bool wants_x_, wants_weights_;
};

struct EdgeReduceRule : Rule {
  static Gradients backward(Context* context, const Gradients& gradients) {
    return EdgeGradients(context).from(gradients[0]);
  }
};

struct EdgeDotRule : Rule {
  static Gradients backward(Context* context, const Gradients& gradients) {
    const Gradients saved = context->get_saved_variables();
    const Ends sources(saved, 2), targets(saved, 5);
    auto& data = context->saved_data;
    Gradients found(2);
    if (context->needs_input_grad(0))
      found[0] = sum_along(saved[1], targets, sources, gradients[0], data["sources"].toSymInt());
    if (context->needs_input_grad(1))
      found[1] = sum_along(saved[0], sources, targets, gradients[0], data["targets"].toSymInt());
    return found;
  }
};

at::Tensor only_if(bool is_needed, Input tensor) { return is_needed ? tensor : at::Tensor(); }

}  // namespace

std::tuple<at::Tensor, at::Tensor, at::Tensor> EdgeReduce::differentiate(
    Input x, OptionalInput source, Input target, OptionalInput weights, c10::SymInt size,
    Text reduce, OptionalInput offsets, OptionalInput order, OptionalInput source_offsets,
    OptionalInput source_order) {
  if (any_tensor(has_tangent, x, weights)) {
    return decomposed<EdgeReduce>(x, source, target, weights, size, reduce, offsets, order,
                                  source_offsets, source_order);
  }
  const auto results = below_autograd(dispatch<EdgeReduce>, x, source, target, weights, size,
                                      reduce, offsets, order, source_offsets, source_order);
  record<EdgeReduceRule>({x, or_absent(weights)}, std::get<0>(results), [&](Context& context) {
    // A sum for x alone keeps nothing sorted, and a mean only the offsets that count its edges.
    const bool reads_x = is_scatter_extreme(reduce) || needs_gradient(or_absent(weights));
    const at::Tensor ends = offsets.value_or(std::get<1>(results));
    context.save_for_backward({only_if(reads_x, x), or_absent(weights), or_absent(source),
                               or_absent(source_offsets), or_absent(source_order), target,
                               only_if(reads_x, ends),
                               only_if(reads_x, offsets ? or_absent(order) : std::get<2>(results)),
                               only_if(reduce == "mean", ends)});
    context.saved_data["reduce"] = std::string(reduce);
    context.saved_data["rows"] = x.sym_size(0);
  });
  return results;
}

at::Tensor EdgeDot::differentiate(Input at_sources, Input at_targets, Input source, Input target,
                                  int64_t rank, bool in_float32, Input offsets, OptionalInput order,
                                  OptionalInput source_offsets, OptionalInput source_order) {
  if (any_tensor(has_tangent, at_sources, at_targets)) {
    return decomposed<EdgeDot>(at_sources, at_targets, source, target, rank, in_float32, offsets,
                               order, source_offsets, source_order);
  }
  at::Tensor result =
      below_autograd(dispatch<EdgeDot>, at_sources, at_targets, source, target, rank, in_float32,
                     offsets, order, source_offsets, source_order);
  record<EdgeDotRule>({at_sources, at_targets}, result, [&](Context& context) {
    context.save_for_backward({only_if(needs_gradient(at_targets), at_sources),
                               only_if(needs_gradient(at_sources), at_targets), source,
                               or_absent(source_offsets), or_absent(source_order), target, offsets,
                               or_absent(order)});
    context.saved_data["sources"] = at_sources.sym_size(0);
    context.saved_data["targets"] = at_targets.sym_size(0);
  });
  return result;
}

}  // namespace gpuops
