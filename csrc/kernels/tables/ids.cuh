// Checking an id against its own table.
#pragma once

#include "kernels/common/indices.cuh"

namespace gpuops::kernels {
namespace {

__device__ __noinline__ void report_bad_id(OpName op, uint32_t table, int64_t id, uint32_t rows) {
  if (!is_first_failure()) return;
  printf("gpuops::%s: id %lld is out of range for table %u, which has %u rows\n", op.text,
         static_cast<long long>(id), table, rows);
  fail_stream();
}

GPUOPS_DEVICE bool names_row(int64_t id, uint32_t rows) { return static_cast<uint64_t>(id) < rows; }

}  // namespace
}  // namespace gpuops::kernels
