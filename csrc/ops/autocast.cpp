// Under autocast, the products run in the dtype that the user chose, as torch.matmul does. The
// other operators need no kernel: they keep or promote dtypes, with autocast or without.
#include "torch_compat/autocast.h"

#include <torch/library.h>

#include "ops/operators.h"

namespace gpuops {
namespace {

template <class Op, size_t Place, class Argument>
auto cast_argument(const AutocastRegion& region, const Argument& argument, bool is_packed) {
  if constexpr (Op::kPackedArguments >> Place & 1) {
    return is_packed ? argument : region.cast(argument);
  } else if constexpr (Place == 0 || Place != Op::kSparedArgument) {
    return region.cast(argument);
  } else {
    // Beside the region's half type, the other one would be refused.
    const at::ScalarType dtype = argument.scalar_type();
    const bool clashes = (dtype == at::kHalf || dtype == at::kBFloat16) && dtype != region.dtype();
    return clashes ? argument.to(at::kFloat) : argument;
  }
}

template <class Op, class Result, class... Arguments, size_t... Place>
auto in_lower_precision(at::DeviceType device, std::index_sequence<Place...>) {
  return [device](Arguments... arguments) -> Result {
    const AutocastRegion region(device);
    bool is_packed = false;
    if constexpr (Op::kPackedArguments != 0)
      is_packed = std::get<sizeof...(Place) - 1>(std::tie(arguments...)) != "none";
    return dispatch<Op>(cast_argument<Op, Place>(region, arguments, is_packed)...);
  };
}

template <class Op, class Result, class... Arguments>
auto in_lower_precision(at::DeviceType device, Result (*)(Arguments...)) {
  return in_lower_precision<Op, Result, Arguments...>(device,
                                                      std::index_sequence_for<Arguments...>());
}

void register_autocast(torch::Library& library, at::DeviceType device) {
  for_each_operator([&](auto op) {
    using Op = decltype(op);
    if constexpr (Op::kAutocasts) {
      library.impl(std::string(kNameOf<Op>).c_str(),
                   in_lower_precision<Op>(device, Op::differentiate));
    }
  });
}

}  // namespace

TORCH_LIBRARY_IMPL(gpuops, AutocastCPU, library) { register_autocast(library, at::kCPU); }
TORCH_LIBRARY_IMPL(gpuops, AutocastCUDA, library) { register_autocast(library, at::kCUDA); }
TORCH_LIBRARY_IMPL(gpuops, AutocastPrivateUse1, library) {
  register_autocast(library, at::kPrivateUse1);
}

}  // namespace gpuops
