// A product whose operands may be gathered as they are packed.
#pragma once

#include "plan/gemm/gemm.h"
#include "plan/quantized/packed.h"

namespace gpuops::cpu {

// Where each row, or each column, starts: in elements, or -1 for zeros. The matrix's own stride on
// that side is then 0. At most one side is picked.
struct Picks {
  const int64_t* rows = nullptr;
  const int64_t* columns = nullptr;

  bool any() const { return rows || columns; }
  Picks transposed() const { return {columns, rows}; }
};

struct Product : Gemm {
  Picks a_picks, b_picks;

  Product transposed() const {
    return {Gemm::transposed(), b_picks.transposed(), a_picks.transposed()};
  }
};

void multiply(const Product& product);
// By one of the matrices of `b`. The product is not a batch.
void multiply(const Product& product, const PackedFactor& b, int64_t matrix);

}  // namespace gpuops::cpu
