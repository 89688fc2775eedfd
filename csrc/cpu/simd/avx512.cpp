#ifdef __x86_64__
#define GPUOPS_VECTOR_BYTES 64
#define GPUOPS_TARGET "avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512dq"
#include "cpu/simd/routines.h"

const gpuops::cpu::SimdTable gpuops::cpu::kAvx512Table = make_table("matmul_avx512");
#endif
