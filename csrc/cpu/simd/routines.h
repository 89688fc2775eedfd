// The whole set of routines, for one instruction set.
#pragma once

// clang-format off
#include "cpu/simd/target_begin.h"
#include "cpu/gemm/packed_matmul.h"
#include "cpu/reduce/row_sums.h"
#include "cpu/copy/shuffles.h"
#include "cpu/gemm/skinny_matmul.h"
#include "cpu/gemm/activation_rows.h"
#include "cpu/moe/combine_rows.h"
#include "cpu/reduce/segment_pieces.h"
#include "cpu/reduce/entry_values.h"
#include "cpu/tables/run_sums.h"
#include "cpu/loss/loss_rows.h"
#include "cpu/quantized/expand_rows.h"
#include "cpu/quantized/packed_dots.h"
#include "cpu/simd/target_end.h"
// clang-format on

namespace gpuops::cpu {
namespace {

constexpr SimdTable make_table(const char* matmul_name) {
  return {matmul_name,     kVectorBytes,      copy_vectors,  transpose_tile,
          copy_stepped,    copy_planes,       add_to_block,  sum_rows,
          multiply_packed, multiply_skinny,   activate_rows, differentiate_rows,
          combine_rows,    reduce_pieces,     join_pieces,   compute_entries,
          sum_runs,        cross_entropy_row, expand_rows,   multiply_packed_rows};
}

}  // namespace
}  // namespace gpuops::cpu
