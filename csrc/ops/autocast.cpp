// Under autocast, the products run in the dtype that the user chose, as torch.matmul does. The
// other operators need no kernel: they keep or promote dtypes, with autocast or without.
// This file compiles with the derivatives, which already pay for most of ATen's headers.
#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include "ops/dispatch.h"

namespace gpuops::autocast {
namespace {

template <const char* Name, class... Arguments>
void lower_precision(torch::Library& library, at::DeviceType device,
                     dispatch::Operator<Name, at::Tensor, Arguments...> op) {
  library.impl(Name, [device, op](Arguments... arguments) {
    const c10::impl::ExcludeDispatchKeyGuard guard(
        at::autocast::get_autocast_dispatch_key_from_device_type(device));
    const at::ScalarType dtype = at::autocast::get_autocast_dtype(device);
    // Passes on all but floating-point tensors as they are, and casts a weight once for a region.
    return op(at::autocast::cached_cast(dtype, arguments, device)...);
  });
}

void register_products(torch::Library& library, at::DeviceType device) {
  lower_precision(library, device, dispatch::matmul);
  lower_precision(library, device, dispatch::grouped_matmul);
  lower_precision(library, device, dispatch::grouped_outer);
}

}  // namespace

TORCH_LIBRARY_IMPL(gpuops, AutocastCPU, library) { register_products(library, at::kCPU); }
TORCH_LIBRARY_IMPL(gpuops, AutocastCUDA, library) { register_products(library, at::kCUDA); }
TORCH_LIBRARY_IMPL(gpuops, AutocastPrivateUse1, library) {
  register_products(library, at::kPrivateUse1);
}

}  // namespace gpuops::autocast
