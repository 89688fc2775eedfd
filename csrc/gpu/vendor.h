// All that differs between CUDA and MUSA on the host. Each folder of vendor/ defines it.
#pragma once

#include "kernels/launch.h"
#include "ops/backend.h"
#include "plan/chip.h"

namespace gpuops::gpu::vendor {

kernels::Stream current_stream(at::Device device);

Chip describe_chip(at::Device device);

// From PyTorch's allocator, for the device's current stream.
at::Tensor allocate(c10::SymIntArrayRef sizes, at::ScalarType dtype, at::Device device,
                    at::MemoryFormat format);

// Whether the vendor's library should multiply where we have only the portable kernel.
bool library_is_preferred(DType dtype, at::Device device);

}  // namespace gpuops::gpu::vendor
