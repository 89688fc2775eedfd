// Private hooks through which tests and benchmarks see and steer the choice of kernels.
#pragma once

#include <string>
#include <vector>

#include "ops/export.h"
#include "plan/gemm/route.h"

namespace gpuops {

// Records that this thread started the kernel called `name`, a string literal.
GPUOPS_EXPORT void note_kernel(const char* name);

// The kernels that this thread has started since it last asked, each named once.
std::vector<std::string> take_noted_kernels();

// How far kernels may go beyond portable code. On a GPU, any cap below kSm80 means portable.
enum class FeatureCap { kPortable, kAvx2, kSm80, kBest };

GPUOPS_EXPORT FeatureCap feature_cap();
void set_feature_cap(FeatureCap cap);

// For this thread's products on a GPU.
GPUOPS_EXPORT const ForcedGemmPlan& forced_gemm_plan();
void set_forced_gemm_plan(const ForcedGemmPlan& plan);

}  // namespace gpuops
