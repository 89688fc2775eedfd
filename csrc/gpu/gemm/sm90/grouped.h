#pragma once

#include "gpu/queue.h"

namespace gpuops::gpu::sm90 {

void multiply_groups_on_tensor_cores(const GroupedGemm& job, const Queue& queue);

}  // namespace gpuops::gpu::sm90
