// Compiles what follows, up to target_end.h, for the instruction set that the including file has
// named with GPUOPS_VECTOR_BYTES and, beyond the baseline, GPUOPS_TARGET. A target given here
// rather than on the command line leaves the standard library's inline functions fit for any
// processor.
#pragma once

#ifdef GPUOPS_TARGET
#include <immintrin.h>
#endif

#include <utility>

#include "base/word.h"
#include "cpu/cpu.h"
#include "cpu/simd/table.h"

#define GPUOPS_PRAGMA_TEXT(...) _Pragma(#__VA_ARGS__)
#define GPUOPS_PRAGMA(...) GPUOPS_PRAGMA_TEXT(__VA_ARGS__)

#if defined(GPUOPS_TARGET) && defined(__clang__)
GPUOPS_PRAGMA(clang attribute push(__attribute__((target(GPUOPS_TARGET))), apply_to = function))
#elif defined(GPUOPS_TARGET)
GPUOPS_PRAGMA(GCC target(GPUOPS_TARGET))
#endif
