// Planning a product takes as long as launching it, and models repeat their shapes. Each thread
// remembers recent answers, which changes none of them.
#pragma once

#include "plan/gemm/sm90_choice.h"

namespace gpuops::gpu::sm90 {

// choose_sm90_kernel(), which does not depend on the high bits of addresses.
inline Sm90Choice remembered_choice(const GemmLaunch& gemm, const Fusion& fusion, bool allows_tf32,
                                    const Chip& chip) {
  if (chip.forced.kernel != GemmKernel::kPlanned)
    return choose_sm90_kernel(gemm, fusion, allows_tf32, chip);
  using Key = std::array<int64_t, 28>;
  constexpr int kEntryBits = 8, kCacheLineBytes = 128;
  thread_local std::vector<std::pair<Key, Sm90Choice>> entries(1 << kEntryBits);

  int64_t settings = 0;
  for (const int each :
       {int(gemm.dtypes[kA]), int(gemm.dtypes[kC]), int(fusion.activation.function),
        int(fusion.activation.is_gated), int(allows_tf32), int(gemm.is_invariant)}) {
    settings = settings << 8 | each;
  }
  Key key{settings,
          gemm.m,
          gemm.n,
          gemm.k,
          gemm.batch_size[0],
          gemm.batch_size[1],
          chip.sm_count,
          gemm.matrix[kBias].data != nullptr};
  auto rest = key.begin() + 8;
  for (const GemmOperand which : {kA, kB, kBias, kC}) {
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
  if (entry.first != key) entry = {key, choose_sm90_kernel(gemm, fusion, allows_tf32, chip)};
  return entry.second;
}

}  // namespace gpuops::gpu::sm90
