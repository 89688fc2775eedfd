// Where one call's GPU work goes.
#pragma once

#include <c10/core/DeviceGuard.h>

#include "gpu/vendor.h"

namespace gpuops::gpu {

// With what tests have capped or forced.
Chip chip_within_cap(at::Device device);

// Makes the tensors' device current for as long as it lives.
class Queue {
  const c10::DeviceGuard guard_;

 public:
  explicit Queue(at::Device device);

  const at::Device device;
  const kernels::Stream stream;
  const Chip chip;

  // Memory that may be freed as soon as the kernels that use it are queued.
  at::Tensor workspace(int64_t count, at::ScalarType dtype = at::kByte) const {
    return vendor::allocate({c10::SymInt(count)}, dtype, device, at::MemoryFormat::Contiguous);
  }
};

// Plans the job for the chip, and launches its kernels.
#define GPUOPS_DECLARE(Job) void run(const Job& job, const Queue& queue);
GPUOPS_FOR_EACH_JOB(GPUOPS_DECLARE)
#undef GPUOPS_DECLARE

const Backend& backend();

}  // namespace gpuops::gpu
