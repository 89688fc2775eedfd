#include "cpu/cpu.h"
#include "cpu/simd/table.h"
#include "ops/diagnostics.h"

namespace gpuops::cpu {
namespace {

// Waking a thread takes about as long as activating this many values.
constexpr int64_t kValuesPerThread = 8 << 10;

}  // namespace

void run(const ActivationJob& job) {
  note_kernel("activation");
  parallel_for(job.rows, kValuesPerThread / job.width,
               [&](int64_t begin, int64_t end) { simd().activate_rows(job, begin, end); });
}

void run(const ActivationGradientJob& job) {
  note_kernel("activation_gradient");
  parallel_for(job.rows, kValuesPerThread / job.width,
               [&](int64_t begin, int64_t end) { simd().differentiate_rows(job, begin, end); });
}

}  // namespace gpuops::cpu
