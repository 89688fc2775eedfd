#pragma once

#include "gpu/queue.h"

namespace gpuops::gpu::hopper {

void multiply_groups_on_tensor_cores(const GroupedGemm& job, const Queue& queue);

}  // namespace gpuops::gpu::hopper
