// A product whose rows are picked by an index and cut into groups.
#pragma once

#include "plan/gemm/gemm_launch.h"
#include "plan/index/groups.h"

namespace gpuops {

// grouped_matmul cuts M into groups, each with its own b and bias. Its weight gradient cuts K, and
// each group has its own c. Either way, the groups are batch axis 0, and any length may be 0.
// Running it also checks every offset and index.
struct GroupedGemm {
  GemmLaunch gemm;
  bool groups_along_k;
  Groups groups;
  RowPicker picker;
  GemmOperand picked;

  // An operand that is cut into groups, as [rows, width].
  GPUOPS_HOST_DEVICE Matrix rows_of(GemmOperand which) const {
    return groups_along_k && which == kA ? gemm.matrix[kA].transposed() : gemm.matrix[which];
  }

  GPUOPS_HOST_DEVICE int64_t width_of(GemmOperand which) const {
    return !groups_along_k ? gemm.k : which == kA ? gemm.m : gemm.n;
  }

  GPUOPS_HOST_DEVICE RowPicker picker_of(GemmOperand which) const {
    return which == picked ? picker : RowPicker{};
  }

  int64_t stored_rows(GemmOperand which) const {
    return picker_of(which).has_index() ? picker.indices.bound : groups.rows();
  }

  // Kernels for quantised weights also take a dense product, as one that has no offsets.
  bool is_dense() const { return gemm.batch_size[0] != groups.count; }

  bool has_products() const { return gemm.m > 0 && gemm.n > 0 && groups.count > 0; }
};

}  // namespace gpuops
