// Planning a product takes as long as launching it, and models repeat their shapes. Each thread
// remembers recent answers, which changes none of them.
#pragma once

#include "plan/chip.h"
#include "plan/gemm/gemm_launch.h"

namespace gpuops::gpu::sm90 {

// plan(), which may depend on `flag`, the chip, and all of `gemm` but the high bits of addresses.
template <class Plan>
auto remembered(const GemmLaunch& gemm, bool flag, const Chip& chip, Plan plan) {
  using Key = std::array<int64_t, 23>;
  constexpr int kEntryBits = 6, kCacheLineBytes = 128;
  thread_local std::vector<std::pair<Key, decltype(plan())>> entries(1 << kEntryBits);

  Key key{static_cast<int64_t>(gemm.dtypes[kA]),
          gemm.m,
          gemm.n,
          gemm.k,
          gemm.batch_size[0],
          gemm.batch_size[1],
          flag,
          chip.sm_count};
  auto rest = key.begin() + 8;
  for (const GemmOperand which : {kA, kB, kC}) {
    const Matrix& matrix = gemm.matrix[which];
    for (const int64_t value :
         {int64_t(address_of(matrix.data) % kCacheLineBytes), matrix.row_stride,
          matrix.column_stride, gemm.batch_stride[0][which], gemm.batch_stride[1][which]}) {
      *rest++ = value;
    }
  }
  uint64_t hash = 0;
  for (const int64_t value : key) hash = (hash + value) * 0x9e3779b97f4a7c15;
  auto& entry = entries[hash >> (64 - kEntryBits)];
  if (entry.first != key) entry = {key, plan()};
  return entry.second;
}

}  // namespace gpuops::gpu::sm90
