#ifdef __x86_64__
#define GPUOPS_VECTOR_BYTES 32
#define GPUOPS_TARGET "avx2,fma,f16c"
#include "cpu/simd/routines.h"

const gpuops::cpu::SimdTable gpuops::cpu::kAvx2Table = make_table("matmul_avx2");
#endif
