#define GPUOPS_VECTOR_BYTES 16
#include "cpu/simd/routines.h"

const gpuops::cpu::SimdTable gpuops::cpu::kPortableTable = make_table("matmul_portable");
