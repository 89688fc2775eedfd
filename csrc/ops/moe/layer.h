// What the forward and the backward of moe share.
#pragma once

#include "ops/gemm/grouped_matmul.h"
#include "ops/operators.h"
#include "plan/moe/moe.h"

namespace gpuops {

// The arguments that say what an expert computes from its weights.
struct ExpertOptions {
  bool transposed;
  Text activation;
  std::optional<double> limit;
  OptionalInput up_scales, down_scales;
  Text format;
};

// The floating-point inputs of an expert layer, checked.
struct ExpertLayer {
  const Call call;
  const at::Tensor &x, &expert_weights;
  const Weight up, down;
  const at::Tensor up_bias, down_bias;
  const bool transposed;
  const Activation activation;

  ExpertLayer(const Backend& backend, Input x, Input up, Input down, Input expert_weights,
              OptionalInput up_bias, OptionalInput down_bias, const ExpertOptions& options);

  c10::SymInt experts() const { return up.matrices.sym_size(0); }
  c10::SymInt inner_width() const { return down.matrices.sym_size(transposed ? 2 : 1); }
  c10::SymInt preactivation_width() const { return inner_width() * activation.halves(); }

  // Fills `result` with the sum of each token's rows, weighted or not.
  void combine(Input result, Input rows, const int32_t* inverse_order, bool is_weighted) const;
};

// The rows of _moe_forward's `routes`.
enum RouteRow { kOrder, kTokens, kInverseOrder };

// A row of `values` for each sorted assignment, as the input of products that use each row `uses`
// times. They are gathered as they are multiplied, unless storing them is quicker.
class SortedRows {
 public:
  SortedRows(const Call& call, Input values, Input routes, Input offsets, int64_t uses);

  GroupedRows get() const { return {values_, offsets_, index_, "pad"}; }

 private:
  at::Tensor values_, index_;
  const at::Tensor& offsets_;
};

inline int32_t* route_data(Input routes, int row) {
  return reinterpret_cast<int32_t*>(readable(routes)) + row * routes.size(1);
}

}  // namespace gpuops
