// All that the operators ask of a device.
#pragma once

#include <ATen/core/Tensor.h>

#include "ops/export.h"
#include "plan/gemm/route.h"
#include "plan/jobs.h"

namespace torch {
class Library;
}

namespace gpuops {

struct DecodeJob;
struct Fusion;
struct HeadProduct;
struct PackedFactor;

class Kernels {
 public:
  virtual ~Kernels() = default;

#define GPUOPS_DECLARE(Job) virtual void run(const Job& job, at::Device device) const = 0;
  GPUOPS_FOR_EACH_JOB(GPUOPS_DECLARE)
#undef GPUOPS_DECLARE

  virtual Offer offer(const Gemm& gemm, const Fusion& fusion, at::Device device) const = 0;
  virtual Offer offer(const GroupedGemm& job, const Fusion& fusion, at::Device device) const = 0;
  // For a device that has offered to fuse.
  virtual void run_fused(const Gemm&, const Fusion&, at::Device) const {}
  virtual void run_fused(const GroupedGemm&, const Fusion&, at::Device) const {}
  // Does nothing, and returns false, where the device has no kernel that takes the work.
  virtual bool run_fused(const DecodeJob&, at::Device) const { return false; }

  virtual PackedOffer offer(const Gemm&, const PackedFactor&, at::Device) const = 0;
  virtual PackedOffer offer(const GroupedGemm&, const PackedFactor&, at::Device) const = 0;
  virtual void run_packed(const Gemm&, const PackedFactor&, const Fusion&, at::Device) const = 0;
  virtual void run_packed(const GroupedGemm&, const PackedFactor&, const Fusion&,
                          at::Device) const = 0;

  // Whether a loss whose logits are this product has kernels of its own for all three.
  virtual bool takes_head(const Gemm&, Multiplier, at::Device) const { return false; }
  virtual void run_fused(const HeadProduct&, at::Device) const {}

  // Whether ATen has one kernel for all the groups.
  virtual bool has_grouped_mm(const GroupedGemm&, at::Device) const { return false; }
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
