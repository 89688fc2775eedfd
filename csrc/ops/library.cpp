// Registers the operators: their schemas, their derivatives, and their kernels for any backend.
#include <ATen/Context.h>
#include <torch/library.h>

#include "ops/diagnostics.h"
#include "ops/operators.h"
#include "ops/out/twins.h"

namespace gpuops {
namespace {

template <class Result, class... Arguments>
void bind(torch::Library& library, const Call& call, Result (*op)(const Call&, Arguments...)) {
  library.impl(std::string(call.op).c_str(), [call, op](Arguments... arguments) -> Result {
    return op(call, std::forward<Arguments>(arguments)...);
  });
}

// Stands in on every device that has no kernels. The operators' own checks come first.
at::Tensor explain_missing_backend(c10::SymIntArrayRef, at::ScalarType, at::Device device,
                                   at::MemoryFormat) {
  const std::string type = c10::DeviceTypeName(device.type(), /*lower_case=*/true);
  TORCH_CHECK_NOT_IMPLEMENTED(type != "cuda" || !at::Context::hasROCM(),
                              "gpuops: ROCm is not supported; the operators run on the CPU, on "
                              "NVIDIA's CUDA and on MUSA");
  const char* needs = type == "cuda"
                          ? "an nvcc of torch's major CUDA version, on PATH or in CUDA_HOME"
                      : type == "musa" ? "torch_musa, with mcc on PATH or in MUSA_HOME"
                                       : nullptr;
  TORCH_CHECK_NOT_IMPLEMENTED(needs, "gpuops: the operators run on cpu, cuda and musa, not on ",
                              type);
  TORCH_CHECK_NOT_IMPLEMENTED(false, "gpuops: this build has no kernels for ", type,
                              " (`python -m torch_gpuops` says why). Install ", needs,
                              ", then rebuild in the source folder: "
                              "pip install --force-reinstall --no-deps --no-cache-dir .");
}

void register_refusals(torch::Library& library) {
  register_operators(library, {explain_missing_backend, nullptr});
}

void cap_features(std::string_view name) {
  TORCH_CHECK_VALUE(name == "portable" || name == "avx2" || name == "sm80" || name == "best",
                    "gpuops::_cap_features: expected 'portable', 'avx2', 'sm80' or 'best', not ",
                    name);
  set_feature_cap(name == "portable" ? FeatureCap::kPortable
                  : name == "avx2"   ? FeatureCap::kAvx2
                  : name == "sm80"   ? FeatureCap::kSm80
                                     : FeatureCap::kBest);
}

// The fields of a ForcedGemmPlan, or none.
void force_gemm_plan(std::vector<int64_t> plan) {
  TORCH_CHECK_VALUE(plan.empty() || plan.size() == 7,
                    "gpuops::_force_gemm_plan: expected a kernel, and the six fields of a Tiling");
  if (plan.empty()) return set_forced_gemm_plan({});
  set_forced_gemm_plan(
      {static_cast<GemmKernel>(plan[0]),
       {int(plan[1]), int(plan[2]), int(plan[3]), plan[4] != 0, int(plan[5]), int(plan[6])}});
}

}  // namespace

void register_operators(torch::Library& library, const Backend& backend) {
  for_each_operator(
      [&](auto op) { bind(library, {kNameOf<decltype(op)>, backend}, decltype(op)::run); });
  register_out_twins(library, backend);
  bind(library, {kNameOf<UpdateRows>, backend}, UpdateRows::run);
  bind(library, {kNameOf<LinearCrossEntropyKeeping>, backend}, LinearCrossEntropyKeeping::run);
}

TORCH_LIBRARY(gpuops, library) {
  for_each_operator([&](auto op) {
    const std::string schema(op.kSchema);
    library.def(schema.c_str(), {at::Tag::pt2_compliant_tag});
    if (op.kOutPosition == 0) return;
    library.def(out_twin_schema(schema, op.kOutPosition).c_str(), {at::Tag::pt2_compliant_tag});
  });
  library.def(std::string(UpdateRows::kSchema).c_str());
  library.def(std::string(LinearCrossEntropyKeeping::kSchema).c_str());
  library.def("_take_kernel_names() -> str[]", take_noted_kernels);
  library.def("_cap_features(str name) -> ()", cap_features);
  library.def("_force_gemm_plan(int[] plan) -> ()", force_gemm_plan);
}

TORCH_LIBRARY_IMPL(gpuops, Autograd, library) {
  for_each_operator([&](auto op) {
    library.impl(std::string(kNameOf<decltype(op)>).c_str(), decltype(op)::differentiate);
  });
}

TORCH_LIBRARY_IMPL(gpuops, Meta, library) {
  register_operators(library, {allocate_with_aten, nullptr});
}

TORCH_LIBRARY_IMPL(gpuops, CompositeExplicitAutograd, library) { register_refusals(library); }

// That key leaves out nested tensors, and a jagged one passes only through the first of these.
TORCH_LIBRARY_IMPL(gpuops, AutogradNestedTensor, library) { register_refusals(library); }
TORCH_LIBRARY_IMPL(gpuops, NestedTensorCPU, library) { register_refusals(library); }
TORCH_LIBRARY_IMPL(gpuops, NestedTensorCUDA, library) { register_refusals(library); }

}  // namespace gpuops
