#include "gpu/queue.h"
#include "ops/diagnostics.h"

namespace gpuops::gpu {

void run(const DequantizeJob& job, const Queue& queue) {
  note_kernel("dequantize");
  kernels::dequantize(job, queue.stream);
}

}  // namespace gpuops::gpu
