#include "gpu/queue.h"
#include "ops/call.h"
#include "ops/diagnostics.h"

namespace gpuops::gpu {

void run(const CopyJob& job, const Queue& queue) {
  for_each_copy_launch(job, queue.chip, [&](const CopyLaunch& launch) {
    switch (launch.kernel) {
      case CopyKernel::kRuns:
        note_kernel("copy_runs");
        return kernels::copy_runs(launch, queue.stream);
      case CopyKernel::kTransposed:
        note_kernel("copy_transposed");
        return kernels::copy_transposed(launch, queue.stream);
      case CopyKernel::kInterleave:
        note_kernel("copy_interleave");
        return kernels::copy_interleave(launch, queue.stream);
    }
  });
}

}  // namespace gpuops::gpu
