// Products that read a quantised weight as it is stored.
#pragma once

#include "gpu/queue.h"
#include "plan/quantized/product.h"

namespace gpuops::gpu {

PackedOffer offer(const Gemm& gemm, const PackedFactor& b, const Chip& chip);
PackedOffer offer(const GroupedGemm& job, const PackedFactor& b, const Chip& chip);

void run_packed(const Gemm& gemm, const PackedFactor& b, const Fusion& fusion, const Queue& queue);
void run_packed(const GroupedGemm& job, const PackedFactor& b, const Fusion& fusion,
                const Queue& queue);

namespace sm90 {

// A dense product has no groups.
void multiply_packed(const GroupedGemm& job, const PackedMatrices& weights, const Fusion& fusion,
                     const PackedTiling& tiling, const Queue& queue);

}  // namespace sm90
}  // namespace gpuops::gpu
