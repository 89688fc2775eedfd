// Where one call's GPU work goes.
#pragma once

#include <c10/core/DeviceGuard.h>

#include "gpu/vendor.h"

namespace gpuops::gpu {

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

void copy(const CopyJob& job, const Queue& queue);
void gather(const GatherJob& job, const Queue& queue);

// Kernels for one kind of chip. Their file registers them, so a build may leave it out.
class TunedMatmul {
 public:
  virtual ~TunedMatmul() = default;
  // Whether these kernels or the portable one do.
  virtual bool beats_library(const GemmLaunch& gemm, const Chip& chip) const = 0;
  // These return false, having queued nothing, if the work is for the portable kernel.
  virtual bool multiply(const GemmLaunch& gemm, const Queue& queue) const = 0;
  virtual bool multiply(const GroupedGemm& job, const Queue& queue) const = 0;
};

inline const TunedMatmul* tuned_matmul = nullptr;

const Backend& backend();

}  // namespace gpuops::gpu
