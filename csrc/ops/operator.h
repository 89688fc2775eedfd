// How an operator is declared, and called through the dispatcher.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

namespace gpuops {

struct Call;

using Input = const at::Tensor&;
using OptionalInput = const std::optional<at::Tensor>&;
using Tensors = std::vector<at::Tensor>;
using TensorPair = std::tuple<at::Tensor, at::Tensor>;
using Text = std::string_view;

inline at::Tensor or_absent(OptionalInput tensor) { return tensor.value_or(at::Tensor()); }
inline std::optional<at::Tensor> if_present(Input tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

// An operator derives from this, and adds:
//   static constexpr Text kSchema    Exported programs embed it, so it may only ever gain trailing
//                                    arguments with defaults.
//   static Kernel run                Checks, allocates, describes the work and runs it.
//   static Signature differentiate   Calls it below autograd, and records its derivatives.
template <class Function>
struct Operator;

template <class Result, class... Arguments>
struct Operator<Result(Arguments...)> {
  using Signature = Result(Arguments...);
  using Kernel = Result(const Call&, Arguments...);

  // If not 0, there is a twin _NAME_out, which takes its result after this many arguments. The
  // number never changes: arguments that are added later follow the result.
  static constexpr size_t kOutPosition = 0;
  // Whether autocast lowers the precision of its tensors, as it does for torch.matmul.
  static constexpr bool kAutocasts = false;
  // An argument that autocast spares, if not 0.
  static constexpr size_t kSparedArgument = 0;
  // A bit for each argument that is quantised, or holds scales, unless the last one, the format, is
  // "none". Autocast leaves those alone.
  static constexpr uint32_t kPackedArguments = 0;
};

template <class Op>
constexpr Text kNameOf = Op::kSchema.substr(0, Op::kSchema.find('('));

template <class Op, class Signature = typename Op::Signature>
struct Handle;

template <class Op, class Result, class... Arguments>
struct Handle<Op, Result(Arguments...)> {
  Result operator()(Arguments... arguments) const {
    static const auto handle = c10::Dispatcher::singleton()
                                   .findSchemaOrThrow(c10::str("gpuops::", kNameOf<Op>).c_str(), "")
                                   .template typed<Result(Arguments...)>();
    return handle.call(std::forward<Arguments>(arguments)...);
  }
};

// For code that runs above the backends: dispatch<Gather>(x, index, 0, 0, "pad").
template <class Op>
inline constexpr Handle<Op> dispatch;

}  // namespace gpuops
