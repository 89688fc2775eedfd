#pragma once

#include "gpu/queue.h"
#include "plan/loss/head_product.h"

namespace gpuops::gpu::sm90 {

void multiply_head(const HeadProduct& product, const Queue& queue);

}  // namespace gpuops::gpu::sm90
