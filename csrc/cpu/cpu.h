// The CPU kernels. Only backend.cpp sees torch, so the others compile in seconds.
#pragma once

#include <functional>

#include "plan/index/indices.h"
#include "plan/jobs.h"

namespace gpuops {
struct Groups;
struct PackedFactor;
}  // namespace gpuops

namespace gpuops::cpu {

#define GPUOPS_DECLARE(Job) void run(const Job& job);
GPUOPS_FOR_EACH_JOB(GPUOPS_DECLARE)
#undef GPUOPS_DECLARE

void run(const Gemm& gemm, const PackedFactor& b);
void run(const GroupedGemm& job, const PackedFactor& b);

bool prefers_aten(const Gemm& gemm);

// What the kernels take from PyTorch.

// Calls work(begin, end) on shares of [0, count) that are at least `grain` long, in parallel.
void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& work);
int thread_count();
[[noreturn]] void raise_bad_index(const Indices& indices, int64_t index);
[[noreturn]] void raise_bad_id(const OpName& op, int64_t table, int64_t id, int64_t rows);
[[noreturn]] void raise_bad_target(int64_t target, int64_t classes);
[[noreturn]] void raise_bad_offset(const Groups& groups, int64_t group);

// Waking a thread takes about as long as moving this many bytes, or this many multiply-adds.
constexpr int64_t kBytesPerThread = 128 << 10, kProductsPerThread = 384 << 10;
constexpr int64_t kCacheLine = 64;

// The row that the index at `offset` names, or -1 if it names none and the mode allows that.
inline int64_t checked_row(const Indices& indices, int64_t offset) {
  const int64_t index = indices.load(offset), row = indices.row_of(index);
  if (row < 0 && fails_outside(indices.mode)) raise_bad_index(indices, index);
  return row;
}

// Asks for the cache lines of `bytes` bytes. Any address is allowed.
inline void prefetch(const char* data, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += kCacheLine) __builtin_prefetch(data + at);
}

}  // namespace gpuops::cpu
