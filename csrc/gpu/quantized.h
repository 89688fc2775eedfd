// Products that read a quantised weight as it is stored.
#pragma once

#include "gpu/queue.h"

namespace gpuops::gpu {

bool reads_packed(const Gemm& gemm, const PackedFactor& b, const Chip& chip);
bool reads_packed(const GroupedGemm& job, const PackedFactor& b, const Chip& chip);

void run_packed(const Gemm& gemm, const PackedFactor& b, const Queue& queue);
void run_packed(const GroupedGemm& job, const PackedFactor& b, const Queue& queue);

}  // namespace gpuops::gpu
