#include "cpu/cpu.h"
#include "cpu/simd/table.h"
#include "ops/diagnostics.h"

namespace gpuops::cpu {

void run(const CombineJob& job) {
  note_kernel("combine");
  const int64_t token_bytes = (job.per_token + 1) * job.width * bytes_of(job.dtype);
  parallel_for(job.tokens, kBytesPerThread / token_bytes,
               [&](int64_t begin, int64_t end) { simd().combine_rows(job, begin, end); });
}

}  // namespace gpuops::cpu
