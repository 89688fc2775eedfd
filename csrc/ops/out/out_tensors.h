// The tensors that a caller passed as out=, which stand in for new results.
#pragma once

#include "ops/call.h"

namespace gpuops {

class OutTensors {
 public:
  OutTensors(at::TensorList out, bool is_list) : out_(out), is_list_(is_list) {}

  // Notes an argument of the call, which must outlive this object. Only tensors matter.
  void note(const at::Tensor& input) { inputs_.push_back(&input); }
  void note(const std::optional<at::Tensor>& input) {
    if (input && input->defined()) note(*input);
  }
  void note(const at::TensorList& inputs) {
    for (const at::Tensor& input : inputs) note(input);
  }
  template <class Other>
  void note(const Other&) {}

  bool has_lazy_inputs() const;

  void check_count(const Call& call, size_t results) const;

  // Checks the next tensor against the result that it is to hold, and returns it without any lazy
  // conj or neg bit. With the last one, checks that no memory is shared.
  at::Tensor take(const Call& call, c10::SymIntArrayRef sizes, at::ScalarType dtype);

  // Once the results are written, makes up for the lazy bits that take() left out.
  void apply_lazy_bits() const;

 private:
  std::string name(size_t position) const;
  void check_memory(const Call& call) const;

  const at::TensorList out_;
  const bool is_list_;
  c10::SmallVector<const at::Tensor*, 8> inputs_;
  size_t taken_ = 0;
};

}  // namespace gpuops
