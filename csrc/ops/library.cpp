// The schemas, and the registration of the operators for any backend.
#include <ATen/Context.h>
#include <torch/library.h>

#include "ops/diagnostics.h"
#include "ops/operators.h"
#include "ops/out/out_tensors.h"

namespace gpuops {
namespace {

template <class Result, class... Arguments>
void bind(torch::Library& library, const Call& call, Result (*op)(const Call&, Arguments...)) {
  library.impl(call.op, [call, op](Arguments... arguments) -> Result {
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
  TORCH_CHECK_VALUE(name == "portable" || name == "avx2" || name == "best",
                    "gpuops::_cap_features: expected 'portable', 'avx2' or 'best', not ", name);
  set_feature_cap(name == "portable" ? FeatureCap::kPortable
                  : name == "avx2"   ? FeatureCap::kAvx2
                                     : FeatureCap::kBest);
}

}  // namespace

void register_operators(torch::Library& library, const Backend& backend) {
  bind(library, {"split", backend}, split);
  bind(library, {"split_equal", backend}, split_equal);
  bind(library, {"concat", backend}, concat);
  bind(library, {"vstack", backend}, vstack);
  bind(library, {"gather", backend}, gather);
  bind(library, {"scatter_sum", backend}, scatter_sum);
  bind(library, {"matmul", backend}, matmul);
  bind(library, {"grouped_matmul", backend}, grouped_matmul);
  bind(library, {"_grouped_outer", backend}, grouped_outer);
  register_out_operators(library, backend);
}

// Exported programs embed these schemas: one may only ever gain trailing arguments with defaults.
TORCH_LIBRARY(gpuops, library) {
  for (const char* schema : {
           "split(Tensor x, SymInt[] sizes, int dim=0) -> Tensor[]",
           "split_equal(Tensor x, int count, int dim=0) -> Tensor[]",
           "concat(Tensor[] tensors, int dim=0) -> Tensor",
           "vstack(Tensor[] tensors) -> Tensor",
           "gather(Tensor x, Tensor index, int dim=0, int batch_dims=0, str mode=\"raise\") -> "
           "Tensor",
           "scatter_sum(Tensor src, Tensor index, SymInt size, int dim=0, int batch_dims=0, "
           "str mode=\"raise\") -> Tensor",
           "matmul(Tensor a, Tensor b, Tensor? bias=None, bool transpose_a=False, "
           "bool transpose_b=False) -> Tensor",
           "grouped_matmul(Tensor x, Tensor weight, Tensor offsets, Tensor? index=None, "
           "Tensor? bias=None, bool transpose_weight=False, str mode=\"raise\") -> Tensor",
           "_grouped_outer(Tensor x, Tensor y, Tensor offsets, Tensor? index=None, "
           "bool transpose=False, str mode=\"raise\") -> Tensor",
           // Behind out=. The rest of the arguments are those of the public twin.
           "_split_out(Tensor x, SymInt[] sizes, int dim, Tensor(a!)[] results) -> ()",
           "_split_equal_out(Tensor x, int count, int dim, Tensor(a!)[] results) -> ()",
           "_concat_out(Tensor[] tensors, int dim, Tensor(a!) result) -> ()",
           "_vstack_out(Tensor[] tensors, Tensor(a!) result) -> ()",
           "_gather_out(Tensor x, Tensor index, int dim, int batch_dims, str mode, "
           "Tensor(a!) result) -> ()",
           "_matmul_out(Tensor a, Tensor b, Tensor? bias, bool transpose_a, bool transpose_b, "
           "Tensor(a!) result) -> ()",
       }) {
    library.def(schema, {at::Tag::pt2_compliant_tag});
  }
  library.def("_take_kernel_names() -> str[]", take_noted_kernels);
  library.def("_cap_features(str name) -> ()", cap_features);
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
