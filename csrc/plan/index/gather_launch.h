// A gather as kernel arguments.
#pragma once

#include <functional>

#include "plan/chip.h"
#include "plan/copy/slots.h"
#include "plan/index/gather.h"

namespace gpuops {

// Under 2^31 points allow 30 axes longer than 1, and the first two are kept whatever their length.
constexpr int kMaxGatherAxes = 32;

// Staging: whole source lines go to shared memory, where picking single words is cheap.
constexpr int kStagedIndicesPerThread = 16;
constexpr int kStagedBytes = kPortableSharedBytes;
// On CUDA, one large block to an SM takes long lines, and loads the next ones meanwhile.
constexpr int kPipelinedThreads = 1024, kMaxGatherStages = 4;

struct Staging {
  uint32_t line_bytes;  // in shared memory; equal to the source's pitch modulo 16
  uint32_t lines_per_tile;
  uint32_t lines_per_block;
  uint32_t stages;   // of one line each; 0 unless pipelined
  uint32_t stretch;  // indices in a block
};

struct GatherLaunch {
  const char* source;
  char* result;
  Indices indices;
  int64_t row_stride;
  uint32_t blocks, run, shares;
  RunCut cut;
  bool is_staged;
  Staging staging;
  // Staged: axis 0 walks the indices and axis 1 the lines. Otherwise axis 0 is the run's.
  int rank;
  Axis32<3> axes[kMaxGatherAxes];
};

void for_each_gather_launch(const GatherJob& job, const Chip& chip,
                            const std::function<void(const GatherLaunch&)>& launch);

}  // namespace gpuops
