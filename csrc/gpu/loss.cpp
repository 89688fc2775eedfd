#include "gpu/queue.h"
#include "ops/diagnostics.h"

namespace gpuops::gpu {

void run(const CrossEntropyJob& job, const Queue& queue) {
  note_kernel("cross_entropy");
  kernels::cross_entropy(job, queue.stream);
}

}  // namespace gpuops::gpu
