#include <cstring>

#include "cpu/cpu.h"
#include "cpu/simd/table.h"
#include "ops/diagnostics.h"

namespace gpuops::cpu {

void run(const CrossEntropyJob& job) {
  // Waking a thread takes about as long as this many logits do.
  constexpr int64_t kLogitsPerThread = 8 << 10;
  note_kernel("cross_entropy");
  const int64_t bytes = bytes_of(job.dtype), loss_bytes = bytes_of(accumulator_of(job.dtype));
  parallel_for(
      job.rows, kLogitsPerThread / larger(job.classes, 1), [&](int64_t begin, int64_t end) {
        for (int64_t row = begin; row < end; ++row) {
          const int64_t target = job.targets[row];
          if (target == job.ignore_index) {
            std::memset(job.losses + row * loss_bytes, 0, loss_bytes);
            if (job.gradient)
              std::memset(job.gradient + row * job.gradient_pitch * bytes, 0, job.classes * bytes);
            continue;
          }
          if (target < 0 || target >= job.classes) raise_bad_target(target, job.classes);
          simd().cross_entropy_row(job, row);
        }
      });
}

}  // namespace gpuops::cpu
