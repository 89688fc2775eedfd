// gather as a loop nest over the result.
#pragma once

#include "plan/index/indices.h"

namespace gpuops {

// The operands of a gather's axes, whose strides are in bytes.
enum GatherOperand { kGatherSource, kGatherIndex, kGatherResult };

// At each point of `axes`, one index picks a run of bytes that is contiguous on both sides.
struct GatherJob {
  const char* source;
  char* result;
  Indices indices;
  int64_t row_stride;
  int64_t run;
  Axes<3> axes;
};

// Orders and merges job.axes, and grows job.run from one element to as much as is contiguous.
inline void simplify(GatherJob& job) {
  job.axes = in_memory_order(job.axes, kGatherResult);
  if (!job.axes.empty() && job.axes[0].stride == Offsets<3>{job.run, 0, job.run}) {
    job.run *= job.axes[0].size;
    job.axes.pop_front();
  }
}

}  // namespace gpuops
