// The staged gather for long lines. cp.async loads the next lines while the block picks from one.
#include <cuda_pipeline_primitives.h>

#include "kernels/common/pdl.h"
#include "kernels/index/line_picker.cuh"
#include "kernels/launch.h"

namespace gpuops::kernels {
namespace {

// Whole vectors go by cp.async. The words before the first and after the last are loaded plainly,
// so nothing outside the line is read. `to` and `from` are equal modulo 16.
template <class Word>
GPUOPS_DEVICE void start_loading(char* to, const char* from, uint32_t bytes) {
  const uint32_t head = static_cast<uint32_t>(0 - address_of(from)) % kWidestWord;
  const uint32_t tail = bytes - (bytes - head) % kWidestWord;
  for (uint32_t at = head + threadIdx.x * kWidestWord; at < tail;
       at += kPipelinedThreads * kWidestWord) {
    __pipeline_memcpy_async(to + at, from + at, kWidestWord);
  }
  // The last threads have the fewest indices.
  const uint32_t edge = (kPipelinedThreads - 1 - threadIdx.x) * sizeof(Word);
  const uint32_t at = edge < head ? edge : tail + edge - head;
  if (at >= bytes) return;
  if constexpr (sizeof(Word) == 4) {
    __pipeline_memcpy_async(to + at, from + at, sizeof(Word));
  } else {
    *reinterpret_cast<Word*>(to + at) = *reinterpret_cast<const Word*>(from + at);
  }
}

template <class Word>
__global__ void __launch_bounds__(kPipelinedThreads)
    pipelined_gather_kernel(const __grid_constant__ GatherLaunch job) {
  extern __shared__ __align__(kWidestWord) char shared[];
  const uint32_t stages = job.staging.stages;
  LinePicker<Word, kPipelinedThreads> picker(job);
  const auto staged = [&](uint32_t line) {
    return shared + line % stages * job.staging.line_bytes +
           address_of(picker.source(line)) % kWidestWord;
  };
  const auto fetch = [&](uint32_t line) {
    if (line < picker.end_line)
      start_loading<Word>(staged(line), picker.source(line), picker.line_bytes());
    __pipeline_commit();
  };
  pdl_wait();
  for (uint32_t ahead = 0; ahead + 1 < stages; ++ahead) fetch(picker.first_line + ahead);
  picker.read_indices();
  for (uint32_t line = picker.first_line; line < picker.end_line; ++line) {
    __pipeline_wait_prior(stages - 2);
    // Now the whole line is there, and nobody still reads the stage of the one before.
    __syncthreads();
    fetch(line + stages - 1);
    picker.pick(line, staged(line));
  }
}

template <class Word>
void launch_pipelined(const GatherLaunch& job, Stream stream) {
  constexpr auto kKernel = pipelined_gather_kernel<Word>;
  allow_all_shared_memory<kKernel>();
  const int bytes = job.staging.stages * job.staging.line_bytes;
  launch_pdl(kKernel, Grid{job.blocks, kPipelinedThreads, bytes}, stream, job);
}

}  // namespace

void gather_pipelined(const GatherLaunch& job, Stream stream) {
  (job.cut.word == 1   ? launch_pipelined<uint8_t>
   : job.cut.word == 2 ? launch_pipelined<uint16_t>
                       : launch_pipelined<uint32_t>)(job, stream);
}

}  // namespace gpuops::kernels
