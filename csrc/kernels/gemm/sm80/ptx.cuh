// One named wrapper for each PTX instruction. Shared memory is given by 32-bit addresses.
//
// A build for an older chip too compiles every file for it, so kernels that use these are empty
// there.
#pragma once

#include "base/word.h"
#include "kernels/common/pdl.h"

namespace gpuops::kernels::sm80 {

constexpr int kWarp = 32;

GPUOPS_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

GPUOPS_DEVICE int lane() { return threadIdx.x % kWarp; }

// The shuffle shows the compiler that the value is the same in every lane.
GPUOPS_DEVICE int warp_number() { return __shfl_sync(~0u, threadIdx.x / kWarp, 0); }

// For what is read once, and so passes L1 by. The load is coherent: the kernel ahead may have
// written the data after this one was launched.
GPUOPS_DEVICE Word16 load_streaming(const void* from, bool exists) {
  Word16 word = {};
  if (exists) {
    asm volatile("ld.global.L1::no_allocate.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(word.at[0]), "=r"(word.at[1]), "=r"(word.at[2]), "=r"(word.at[3])
                 : "l"(from));
  }
  return word;
}

GPUOPS_DEVICE void prefetch_to_l2(const void* sector) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(sector));
}

// Whole aligned vectors. Before 9.0 it does nothing.
GPUOPS_DEVICE void prefetch_to_l2(const void* address, uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

// Starts copying 16 bytes, of which the first `bytes` are read and the rest are zeros.
GPUOPS_DEVICE void cp_async(uint32_t to, const void* from, uint32_t bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes)
               : "memory");
}

// These two start nothing unless `condition` holds, and need no branch for that.
#define GPUOPS_CP_ASYNC_IF(last)                                               \
  "{ .reg .pred p, zeros; setp.ne.b32 p, %3, 0; setp.ne.b32 zeros, %2, 0; @p " \
  "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, " last "; }"

GPUOPS_DEVICE void cp_async_if(bool condition, uint32_t to, const void* from, uint32_t bytes) {
  asm volatile(GPUOPS_CP_ASYNC_IF("%2")::"r"(to), "l"(from), "r"(bytes), "r"(int{condition})
               : "memory");
}

// All 16 bytes, or zeros, which takes fewer instructions than a count does.
GPUOPS_DEVICE void cp_async_whole_if(bool condition, uint32_t to, const void* from, bool is_zeros) {
  asm volatile(GPUOPS_CP_ASYNC_IF("zeros")::"r"(to), "l"(from), "r"(int{is_zeros}),
               "r"(int{condition})
               : "memory");
}

#undef GPUOPS_CP_ASYNC_IF

GPUOPS_DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until all but the latest Pending groups of this thread's copies have landed.
template <int Pending>
GPUOPS_DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

GPUOPS_DEVICE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Loads four 8 x 8 matrices of 16-bit values. Each lane gives the address of one row.
#define GPUOPS_LDMATRIX(modifier)                                                             \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])               \
               : "r"(row)                                                                     \
               : "memory")

template <bool Transposes>
GPUOPS_DEVICE void ldmatrix(uint32_t (&pairs)[4], uint32_t row) {
  if constexpr (Transposes) {
    GPUOPS_LDMATRIX(".trans");
  } else {
    GPUOPS_LDMATRIX("");
  }
}

#undef GPUOPS_LDMATRIX

// [16, 16] times [16, 8]. With g = lane / 4: a[0] and a[2] are of row g, a[1] and a[3] of row g +
// 8, and b of column g. acc[i] is of row g + 8 (i / 2), and of column 2 (lane % 4) + i % 2.
#define GPUOPS_MMA(type)                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])               \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

template <class T>
GPUOPS_DEVICE void mma(float* acc, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (std::is_same_v<T, Float16>) {
    GPUOPS_MMA("f16");
  } else {
    GPUOPS_MMA("bf16");
  }
}

#undef GPUOPS_MMA

// (bits & mask) | set. With two constants, the compiler would take two instructions.
GPUOPS_DEVICE uint32_t and_or(uint32_t bits, uint32_t mask, uint32_t set) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(set));
  return bits;
}

// As __byte_perm, but a selector with its top bit set spreads that byte's sign.
GPUOPS_DEVICE uint32_t prmt(uint32_t low, uint32_t high, uint32_t selectors) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selectors));
  return low;
}

// a * b + c in each half of a word, rounded once.
template <class T>
GPUOPS_DEVICE uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, Float16>) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  }
  return pair;
}

// Two fp8 codes as float16, from 8.9 on.
GPUOPS_DEVICE uint32_t cvt_e4m3x2(uint16_t codes) {
  uint32_t pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
  return pair;
}

// Named barriers. Number 0 is __syncthreads().

GPUOPS_DEVICE void bar_sync(int number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

GPUOPS_DEVICE void bar_arrive(int number, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

}  // namespace gpuops::kernels::sm80
