// The warpgroup matrix instruction: a 64 x Columns accumulator, and 16 of K, from shared memory.
#pragma once

#include "kernels/gemm/sm90/ptx.cuh"

namespace gpuops::kernels::sm90 {

// One thread's part of a 64 x Columns tile. In warp w of the warpgroup, lane l holds at index i:
// row 16 w + l / 4 + 8 (i / 2 % 2), column 8 (i / 4) + 2 (l % 4) + i % 2.
template <int Columns>
struct Accumulator {
  static constexpr int kCount = Columns / 2;
  float at[kCount];

  // Keeps the compiler from moving a use of the sums across this point.
  GPUOPS_DEVICE void pin() {
#pragma unroll
    for (float& sum : at) asm volatile("" : "+f"(sum)::"memory");
  }
};

// 64 lines of one stage take this many bytes, whichever way they are stored.
constexpr uint32_t kAtomBytes = 64 * 128;

// The shared-memory descriptor of lines with the 128-byte swizzle, from k = 16 * `quarter` on.
// K-major: a 128-byte row holds 64 k of one line. MN-major: it holds 64 lines at one k.
template <bool IsKMajor>
GPUOPS_DEVICE uint64_t smem_descriptor(uint32_t address, int quarter) {
  constexpr uint32_t kSwizzle128 = 1u << 30, kNextEightRows = 1024 / 16;
  constexpr uint32_t kNextAtom = (IsKMajor ? 1 : kAtomBytes / 16) << 16;
  const uint32_t start = (address & 0x3ffff) / 16 + quarter * (IsKMajor ? 32 : 16 * 128) / 16;
  return uint64_t{kSwizzle128 | kNextEightRows} << 32 | (kNextAtom + start);
}

GPUOPS_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

GPUOPS_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
GPUOPS_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// The instruction names every register, so each width needs a text of its own.
#define GPUOPS_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define GPUOPS_NAMES_32                                                           \
  GPUOPS_NAMES_16                                                                 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, " \
  "%31"
#define GPUOPS_NAMES_48                                                           \
  GPUOPS_NAMES_32                                                                 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, " \
  "%47"
#define GPUOPS_NAMES_64                                                           \
  GPUOPS_NAMES_48                                                                 \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, " \
  "%63"
#define GPUOPS_NAMES_80                                                           \
  GPUOPS_NAMES_64                                                                 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, " \
  "%79"
#define GPUOPS_NAMES_96                                                           \
  GPUOPS_NAMES_80                                                                 \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, " \
  "%95"
#define GPUOPS_NAMES_112                                                                     \
  GPUOPS_NAMES_96                                                                            \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, " \
  "%111"
#define GPUOPS_NAMES_128                                                                   \
  GPUOPS_NAMES_112                                                                         \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, " \
  "%126, %127"

#define GPUOPS_ACC_4(i) \
  "+f"(acc.at[i]), "+f"(acc.at[i + 1]), "+f"(acc.at[i + 2]), "+f"(acc.at[i + 3])
#define GPUOPS_ACC_FROM(i) \
  GPUOPS_ACC_4(i), GPUOPS_ACC_4(i + 4), GPUOPS_ACC_4(i + 8), GPUOPS_ACC_4(i + 12)
#define GPUOPS_ACC_16 GPUOPS_ACC_FROM(0)
#define GPUOPS_ACC_32 GPUOPS_ACC_16, GPUOPS_ACC_FROM(16)
#define GPUOPS_ACC_64 GPUOPS_ACC_32, GPUOPS_ACC_FROM(32), GPUOPS_ACC_FROM(48)
#define GPUOPS_ACC_96 GPUOPS_ACC_64, GPUOPS_ACC_FROM(64), GPUOPS_ACC_FROM(80)
#define GPUOPS_ACC_128 GPUOPS_ACC_96, GPUOPS_ACC_FROM(96), GPUOPS_ACC_FROM(112)

#define GPUOPS_WGMMA_AS(type, columns, count, A, B, ADDS, FLIP_A, FLIP_B)             \
  asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %" #ADDS                         \
               ", 0;"                                                                 \
               "wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type  \
               " {" GPUOPS_NAMES_##count "}, %" #A ", %" #B ", adds, 1, 1, %" #FLIP_A \
                                         ", %" #FLIP_B "; }"                          \
               : GPUOPS_ACC_##count                                                   \
               : "l"(a), "l"(b), "r"(int{adds}), "n"(int{!AIsKMajor}), "n"(int{!BIsKMajor}))

// Starts sums = a b, or sums += a b if `adds`.
#define GPUOPS_DEFINE_WGMMA(columns, count, ...)                                           \
  template <class T, bool AIsKMajor, bool BIsKMajor>                                       \
  GPUOPS_DEVICE void wgmma(Accumulator<columns>& acc, uint64_t a, uint64_t b, bool adds) { \
    if constexpr (std::is_same_v<T, Float16>) {                                            \
      GPUOPS_WGMMA_AS("f16", columns, count, __VA_ARGS__);                                 \
    } else {                                                                               \
      GPUOPS_WGMMA_AS("bf16", columns, count, __VA_ARGS__);                                \
    }                                                                                      \
  }

GPUOPS_DEFINE_WGMMA(32, 16, 16, 17, 18, 19, 20)
GPUOPS_DEFINE_WGMMA(64, 32, 32, 33, 34, 35, 36)
GPUOPS_DEFINE_WGMMA(128, 64, 64, 65, 66, 67, 68)
GPUOPS_DEFINE_WGMMA(192, 96, 96, 97, 98, 99, 100)
GPUOPS_DEFINE_WGMMA(256, 128, 128, 129, 130, 131, 132)

}  // namespace gpuops::kernels::sm90
