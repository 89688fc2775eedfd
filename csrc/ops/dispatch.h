// The operators as the dispatcher offers them, for code that runs above the backends.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

namespace gpuops::dispatch {

template <const char* Name, class Result, class... Arguments>
struct Operator {
  static constexpr size_t kArgumentCount = sizeof...(Arguments);

  Result operator()(Arguments... arguments) const {
    static const auto handle =
        c10::Dispatcher::singleton().findSchemaOrThrow(Name, "").typed<Result(Arguments...)>();
    return handle.call(std::forward<Arguments>(arguments)...);
  }
};

using Input = const at::Tensor&;
using OptionalInput = const std::optional<at::Tensor>&;
using Tensors = std::vector<at::Tensor>;
using Mode = std::string_view;

inline constexpr char kSplit[] = "gpuops::split";
constexpr Operator<kSplit, Tensors, Input, c10::SymIntArrayRef, int64_t> split;

inline constexpr char kSplitEqual[] = "gpuops::split_equal";
constexpr Operator<kSplitEqual, Tensors, Input, int64_t, int64_t> split_equal;

inline constexpr char kConcat[] = "gpuops::concat";
constexpr Operator<kConcat, at::Tensor, at::TensorList, int64_t> concat;

inline constexpr char kVstack[] = "gpuops::vstack";
constexpr Operator<kVstack, at::Tensor, at::TensorList> vstack;

inline constexpr char kGather[] = "gpuops::gather";
constexpr Operator<kGather, at::Tensor, Input, Input, int64_t, int64_t, Mode> gather;

inline constexpr char kScatterSum[] = "gpuops::scatter_sum";
constexpr Operator<kScatterSum, at::Tensor, Input, Input, c10::SymInt, int64_t, int64_t, Mode>
    scatter_sum;

inline constexpr char kMatmul[] = "gpuops::matmul";
constexpr Operator<kMatmul, at::Tensor, Input, Input, OptionalInput, bool, bool> matmul;

inline constexpr char kGroupedMatmul[] = "gpuops::grouped_matmul";
constexpr Operator<kGroupedMatmul, at::Tensor, Input, Input, Input, OptionalInput, OptionalInput,
                   bool, Mode>
    grouped_matmul;

inline constexpr char kGroupedOuter[] = "gpuops::_grouped_outer";
constexpr Operator<kGroupedOuter, at::Tensor, Input, Input, Input, OptionalInput, bool, Mode>
    grouped_outer;

}  // namespace gpuops::dispatch
