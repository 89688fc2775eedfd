#pragma once

#include "ops/operator.h"

namespace gpuops {

struct Split : Operator<Tensors(Input, c10::SymIntArrayRef, int64_t)> {
  static constexpr Text kSchema = "split(Tensor x, SymInt[] sizes, int dim=0) -> Tensor[]";
  static constexpr size_t kOutPosition = 3;
  static Kernel run;
  static Signature differentiate;
};

struct SplitEqual : Operator<Tensors(Input, int64_t, int64_t)> {
  static constexpr Text kSchema = "split_equal(Tensor x, int count, int dim=0) -> Tensor[]";
  static constexpr size_t kOutPosition = 3;
  static Kernel run;
  static Signature differentiate;
};

struct Concat : Operator<at::Tensor(at::TensorList, int64_t)> {
  static constexpr Text kSchema = "concat(Tensor[] tensors, int dim=0) -> Tensor";
  static constexpr size_t kOutPosition = 2;
  static Kernel run;
  static Signature differentiate;
};

struct Vstack : Operator<at::Tensor(at::TensorList)> {
  static constexpr Text kSchema = "vstack(Tensor[] tensors) -> Tensor";
  static constexpr size_t kOutPosition = 1;
  static Kernel run;
  static Signature differentiate;
};

using CopyOperators = std::tuple<Split, SplitEqual, Concat, Vstack>;

}  // namespace gpuops
