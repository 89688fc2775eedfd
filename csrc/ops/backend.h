// All that the operators ask of a device.
#pragma once

#include <ATen/core/Tensor.h>

#include "ops/export.h"
#include "plan/copy/copy.h"
#include "plan/gemm/grouped.h"
#include "plan/index/gather.h"
#include "plan/reduce/scatter.h"

namespace torch {
class Library;
}

namespace gpuops {

class Kernels {
 public:
  virtual ~Kernels() = default;

  virtual void copy(const CopyJob& job, at::Device device) const = 0;
  virtual void gather(const GatherJob& job, at::Device device) const = 0;
  virtual void check(const IndexCheck& job, at::Device device) const = 0;
  virtual void scatter_sum(const ScatterJob& job, at::Device device) const = 0;
  virtual void multiply(const Gemm& gemm, at::Device device) const = 0;
  // Also checks every offset and index.
  virtual void multiply(const GroupedGemm& job, at::Device device) const = 0;

  // Whether GPUOPS_MATMUL=auto hands this product to ATen.
  virtual bool prefers_aten(const Gemm& gemm, at::Device device) const = 0;
  virtual bool prefers_aten(const GroupedGemm& job, at::Device device) const = 0;
};

using Allocate = at::Tensor (*)(c10::SymIntArrayRef sizes, at::ScalarType dtype, at::Device device,
                                at::MemoryFormat format);

struct Backend {
  Allocate allocate;
  // Null for Meta, which only checks and allocates.
  const Kernels* kernels;
};

// Allocates through the dispatcher. That costs about half a microsecond more than a backend's own
// way, but takes symbolic sizes, and fills with NaN when deterministic mode asks for it.
GPUOPS_EXPORT at::Tensor allocate_with_aten(c10::SymIntArrayRef sizes, at::ScalarType dtype,
                                            at::Device device, at::MemoryFormat format);

// Whether a backend must use allocate_with_aten for now.
GPUOPS_EXPORT bool results_need_filling();

GPUOPS_EXPORT void register_operators(torch::Library& library, const Backend& backend);

}  // namespace gpuops
