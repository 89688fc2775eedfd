#include "cpu/simd/table.h"

#include <unistd.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "cpu/cpu.h"
#include "ops/diagnostics.h"

namespace gpuops::cpu {

const SimdTable& simd() {
#ifdef __x86_64__
  // Every processor with AVX2 and FMA also has F16C.
  static const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  static const bool has_avx512 =
      __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
  const FeatureCap cap = feature_cap();
  if (has_avx512 && cap > FeatureCap::kAvx2) return kAvx512Table;
  if (has_avx2 && cap >= FeatureCap::kAvx2) return kAvx2Table;
#endif
  return kPortableTable;
}

Multiply bfloat16_routine() {
#ifdef __x86_64__
  static const bool has_instruction = __builtin_cpu_supports("avx512bf16");
  if (has_instruction && &simd() == &kAvx512Table) return multiply_bfloat16_pairs;
#endif
  return nullptr;
}

bool has_tile_units() {
#ifdef __x86_64__
  constexpr unsigned kAmxBf16 = 1u << 22;
  static const bool found = [] {
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & kAmxBf16);
  }();
  return found;
#else
  return false;
#endif
}

char* thread_scratch(size_t bytes) {
  struct alignas(kCacheLine) Line {
    char bytes[kCacheLine];
  };
  thread_local std::vector<Line> lines;
  if (lines.size() * kCacheLine < bytes) lines = std::vector<Line>(ceil_div(bytes, kCacheLine));
  return reinterpret_cast<char*>(lines.data());
}

int64_t second_level_cache_bytes() {
  constexpr int64_t kUsual = 512 << 10, kMaxUseful = 2 << 20;
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const int64_t reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
  if (reported > 0) return std::min(reported, kMaxUseful);
#endif
  return kUsual;
}

}  // namespace gpuops::cpu
