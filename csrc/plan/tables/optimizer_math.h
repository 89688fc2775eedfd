// PyTorch's Adagrad and SparseAdam, for one GPU thread or one CPU vector.
//
// `Math` has sqrt for the type V. This header includes nothing, so that cpu/simd can compile it for
// each instruction set.
#pragma once

namespace gpuops {
namespace {

template <class T, class Math, class V>
class Optimizer {
  using Acc = AccOf<T>;

 public:
  GPUOPS_MATH Optimizer(const RowUpdate& update, double rate)
      : rule_(update.rule),
        sign_(update.sign),
        rate_(rate),
        epsilon_(update.epsilon),
        shares_{Acc(1 - update.betas[0]), Acc(1 - update.betas[1])} {}

  // How many states have a value for each of the parameter's.
  GPUOPS_MATH int states() const {
    return rule_ == RowRule::kAdam ? 2 : rule_ == RowRule::kAdagrad;
  }

  // For kRowwiseAdagrad, `first` is the row's sum, with this gradient already in it.
  GPUOPS_MATH void step(V gradient, V& parameter, V& first, V& second) const {
    gradient *= sign_;
    if (rule_ == RowRule::kAdagrad) first += gradient * gradient;
    if (rule_ != RowRule::kAdam) return descend(parameter, gradient, first);
    first += (gradient - first) * shares_[0];
    second += (gradient * gradient - second) * shares_[1];
    descend(parameter, first, second);
    // Beside a first moment that survives, a second that rounds to zero would make the next step
    // enormous.
    constexpr Acc kLeastFloat16 = 0x1p-24;
    if constexpr (std::is_same_v<T, Float16>)
      second = ((second > V{}) & (second < V{} + kLeastFloat16)) ? V{} + kLeastFloat16 : second;
  }

 private:
  GPUOPS_MATH void descend(V& parameter, V direction, V square) const {
    const V scale = Math::sqrt(square) + epsilon_;
    parameter -= rate_ * (scale == V{} ? V{} : direction / scale);
  }

  const RowRule rule_;
  const Acc sign_, rate_, epsilon_, shares_[2];
};

}  // namespace
}  // namespace gpuops
