// The weight of a product, plain or quantised.
#pragma once

#include "ops/call.h"
#include "ops/operator.h"
#include "plan/quantized/packed.h"

namespace gpuops {

class Weight {
 public:
  Weight(Input plain) : matrices(plain) {}
  // Checks a quantised one, which then stands for matrices of `dtype`. `name` is for errors.
  Weight(const Call& call, const char* name, Input values, OptionalInput scales, Text format,
         at::ScalarType dtype);
  // For a product with `other`, whose dtype it takes.
  Weight(const Call& call, const char* name, Input values, OptionalInput scales, Text format,
         Input other)
      : Weight(call, name, values, scales, format,
               other.defined() ? other.scalar_type() : at::kFloat) {}

  bool is_packed() const { return format_ != Format::kNone; }

  // The rest is for a packed one, in a call that has data.
  PackedMatrices packed() const;
  at::Tensor expanded(const Call& call) const { return expanded(call, -2, 0, matrices.size(-2)); }
  // Part of the rows or the columns, by `dim`. Columns start at a multiple of kScaleUnit.
  at::Tensor expanded(const Call& call, int64_t dim, int64_t first, int64_t count) const;

  // For a packed one, this only has the shape, dtype and device of what it stands for.
  at::Tensor matrices;

 private:
  Format format_ = Format::kNone;
  at::Tensor values_, scales_;  // with data: [stack, rows, ...]
};

}  // namespace gpuops
