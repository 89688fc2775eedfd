#pragma once

#include <ATen/Context.h>
#include <ATen/cuda/EmptyTensor.h>
#include <torch/version.h>

namespace gpuops {

using at::detail::empty_cuda;

inline bool cuda_allows_tf32() {
#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 10
  return at::globalContext().float32Precision("cuda", "matmul") == "tf32";
#else
  return at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
         at::Float32Precision::TF32;
#endif
}

}  // namespace gpuops
