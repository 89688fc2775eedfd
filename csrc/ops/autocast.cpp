// Under autocast, the products run in the dtype that the user chose, as torch.matmul does. The
// other operators need no kernel: they keep or promote dtypes, with autocast or without.
#include "torch_compat/autocast.h"

#include <torch/library.h>

#include "ops/operators.h"

namespace gpuops {
namespace {

template <class Op, class Result, class... Arguments>
auto in_lower_precision(at::DeviceType device, Result (*)(Arguments...)) {
  return [device](Arguments... arguments) -> Result {
    const AutocastRegion region(device);
    return dispatch<Op>(region.cast(arguments)...);
  };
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
