// The whole set of routines, for one instruction set.
#pragma once

// clang-format off
#include "cpu/simd/target_begin.h"
#include "cpu/simd/packed_matmul.h"
#include "cpu/simd/row_sums.h"
#include "cpu/simd/shuffles.h"
#include "cpu/simd/skinny_matmul.h"
#include "cpu/simd/target_end.h"
// clang-format on

namespace gpuops::cpu {
namespace {

constexpr SimdTable make_table(const char* matmul_name) {
  return {matmul_name, kVectorBytes > 16, copy_vectors, transpose_tile,  copy_stepped,
          copy_planes, add_to_slab,       sum_rows,     multiply_packed, multiply_skinny};
}

}  // namespace
}  // namespace gpuops::cpu
