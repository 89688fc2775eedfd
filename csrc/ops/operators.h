// The list of operators. Schemas, backends, autograd, autocast, the out= twins and the short entry
// are all registered from it.
#pragma once

#include "ops/copy/operators.h"
#include "ops/gemm/operators.h"
#include "ops/index/operators.h"
#include "ops/loss/operators.h"
#include "ops/moe/operators.h"
#include "ops/quantized/operators.h"
#include "ops/reduce/operators.h"
#include "ops/tables/operators.h"

namespace gpuops {

// Calls visit(Op{}) for each.
template <class Visit>
void for_each_operator(Visit&& visit) {
  std::apply(
      [&](auto... op) { (visit(op), ...); },
      std::tuple_cat(CopyOperators{}, IndexOperators{}, ReduceOperators{}, GemmOperators{},
                     MoeOperators{}, TableOperators{}, LossOperators{}, QuantizedOperators{}));
}

}  // namespace gpuops
