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
  template <int Used = Columns>
  GPUOPS_DEVICE void pin() {
#pragma unroll
    for (int i = 0; i < Used / 2; ++i) asm volatile("" : "+f"(at[i])::"memory");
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

// The instruction names every register, so each width needs a text of its own. Each of these adds
// eight columns to the one before.
#define GPUOPS_FIRST_8(X)
#define GPUOPS_FIRST_16(X) GPUOPS_FIRST_8(X) X(4, 5, 6, 7)
#define GPUOPS_FIRST_24(X) GPUOPS_FIRST_16(X) X(8, 9, 10, 11)
#define GPUOPS_FIRST_32(X) GPUOPS_FIRST_24(X) X(12, 13, 14, 15)
#define GPUOPS_FIRST_40(X) GPUOPS_FIRST_32(X) X(16, 17, 18, 19)
#define GPUOPS_FIRST_48(X) GPUOPS_FIRST_40(X) X(20, 21, 22, 23)
#define GPUOPS_FIRST_56(X) GPUOPS_FIRST_48(X) X(24, 25, 26, 27)
#define GPUOPS_FIRST_64(X) GPUOPS_FIRST_56(X) X(28, 29, 30, 31)
#define GPUOPS_FIRST_72(X) GPUOPS_FIRST_64(X) X(32, 33, 34, 35)
#define GPUOPS_FIRST_80(X) GPUOPS_FIRST_72(X) X(36, 37, 38, 39)
#define GPUOPS_FIRST_88(X) GPUOPS_FIRST_80(X) X(40, 41, 42, 43)
#define GPUOPS_FIRST_96(X) GPUOPS_FIRST_88(X) X(44, 45, 46, 47)
#define GPUOPS_FIRST_104(X) GPUOPS_FIRST_96(X) X(48, 49, 50, 51)
#define GPUOPS_FIRST_112(X) GPUOPS_FIRST_104(X) X(52, 53, 54, 55)
#define GPUOPS_FIRST_120(X) GPUOPS_FIRST_112(X) X(56, 57, 58, 59)
#define GPUOPS_FIRST_128(X) GPUOPS_FIRST_120(X) X(60, 61, 62, 63)
#define GPUOPS_FIRST_136(X) GPUOPS_FIRST_128(X) X(64, 65, 66, 67)
#define GPUOPS_FIRST_144(X) GPUOPS_FIRST_136(X) X(68, 69, 70, 71)
#define GPUOPS_FIRST_152(X) GPUOPS_FIRST_144(X) X(72, 73, 74, 75)
#define GPUOPS_FIRST_160(X) GPUOPS_FIRST_152(X) X(76, 77, 78, 79)
#define GPUOPS_FIRST_168(X) GPUOPS_FIRST_160(X) X(80, 81, 82, 83)
#define GPUOPS_FIRST_176(X) GPUOPS_FIRST_168(X) X(84, 85, 86, 87)
#define GPUOPS_FIRST_184(X) GPUOPS_FIRST_176(X) X(88, 89, 90, 91)
#define GPUOPS_FIRST_192(X) GPUOPS_FIRST_184(X) X(92, 93, 94, 95)
#define GPUOPS_FIRST_200(X) GPUOPS_FIRST_192(X) X(96, 97, 98, 99)
#define GPUOPS_FIRST_208(X) GPUOPS_FIRST_200(X) X(100, 101, 102, 103)
#define GPUOPS_FIRST_216(X) GPUOPS_FIRST_208(X) X(104, 105, 106, 107)
#define GPUOPS_FIRST_224(X) GPUOPS_FIRST_216(X) X(108, 109, 110, 111)
#define GPUOPS_FIRST_232(X) GPUOPS_FIRST_224(X) X(112, 113, 114, 115)
#define GPUOPS_FIRST_240(X) GPUOPS_FIRST_232(X) X(116, 117, 118, 119)
#define GPUOPS_FIRST_248(X) GPUOPS_FIRST_240(X) X(120, 121, 122, 123)
#define GPUOPS_FIRST_256(X) GPUOPS_FIRST_248(X) X(124, 125, 126, 127)

#define GPUOPS_NAME(i, j, k, l) ", %" #i ", %" #j ", %" #k ", %" #l
#define GPUOPS_SUM(i, j, k, l) , "+f"(sums[i]), "+f"(sums[j]), "+f"(sums[k]), "+f"(sums[l])

// clang-format off
// `rest` is the text after the sums, and the other arguments are its inputs.
#define GPUOPS_WGMMA_ASM(type, columns, rest, ...)                                                 \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type               \
               " {%0, %1, %2, %3" GPUOPS_FIRST_##columns(GPUOPS_NAME) "}," rest                    \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                        \
                 GPUOPS_FIRST_##columns(GPUOPS_SUM)                                                \
               : __VA_ARGS__)

#define GPUOPS_WGMMA_AS(type, columns, A, B, ADDS, FLIP_A, FLIP_B)                                 \
  GPUOPS_WGMMA_ASM(type, columns,                                                                  \
                   " %" #A ", %" #B ", %" #ADDS ", 1, 1, %" #FLIP_A ", %" #FLIP_B ";",             \
                   "l"(a), "l"(b), "n"(int{Adds}), "n"(int{!AIsKMajor}), "n"(int{!BIsKMajor}))

// The other arguments number the five operands that follow the sums.
#define GPUOPS_WGMMA(AS, columns, ...)                                                             \
  if constexpr (Columns == columns) {                                                              \
    if constexpr (std::is_same_v<T, Float16>) {                                                    \
      AS("f16", columns, __VA_ARGS__);                                                             \
    } else {                                                                                       \
      AS("bf16", columns, __VA_ARGS__);                                                            \
    }                                                                                              \
  }

#define GPUOPS_WGMMA_HELD_AS(type, columns, A0, A1, A2, A3, B)                                     \
  GPUOPS_WGMMA_ASM(type, columns,                                                                  \
                   " {%" #A0 ", %" #A1 ", %" #A2 ", %" #A3 "}, %" #B ", 1, 1, 1, 0;",              \
                   "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
// clang-format on

#define GPUOPS_WGMMA_OF_EACH_WIDTH(AS)            \
  GPUOPS_WGMMA(AS, 8, 4, 5, 6, 7, 8);             \
  GPUOPS_WGMMA(AS, 16, 8, 9, 10, 11, 12);         \
  GPUOPS_WGMMA(AS, 24, 12, 13, 14, 15, 16);       \
  GPUOPS_WGMMA(AS, 32, 16, 17, 18, 19, 20);       \
  GPUOPS_WGMMA(AS, 40, 20, 21, 22, 23, 24);       \
  GPUOPS_WGMMA(AS, 48, 24, 25, 26, 27, 28);       \
  GPUOPS_WGMMA(AS, 56, 28, 29, 30, 31, 32);       \
  GPUOPS_WGMMA(AS, 64, 32, 33, 34, 35, 36);       \
  GPUOPS_WGMMA(AS, 72, 36, 37, 38, 39, 40);       \
  GPUOPS_WGMMA(AS, 80, 40, 41, 42, 43, 44);       \
  GPUOPS_WGMMA(AS, 88, 44, 45, 46, 47, 48);       \
  GPUOPS_WGMMA(AS, 96, 48, 49, 50, 51, 52);       \
  GPUOPS_WGMMA(AS, 104, 52, 53, 54, 55, 56);      \
  GPUOPS_WGMMA(AS, 112, 56, 57, 58, 59, 60);      \
  GPUOPS_WGMMA(AS, 120, 60, 61, 62, 63, 64);      \
  GPUOPS_WGMMA(AS, 128, 64, 65, 66, 67, 68);      \
  GPUOPS_WGMMA(AS, 136, 68, 69, 70, 71, 72);      \
  GPUOPS_WGMMA(AS, 144, 72, 73, 74, 75, 76);      \
  GPUOPS_WGMMA(AS, 152, 76, 77, 78, 79, 80);      \
  GPUOPS_WGMMA(AS, 160, 80, 81, 82, 83, 84);      \
  GPUOPS_WGMMA(AS, 168, 84, 85, 86, 87, 88);      \
  GPUOPS_WGMMA(AS, 176, 88, 89, 90, 91, 92);      \
  GPUOPS_WGMMA(AS, 184, 92, 93, 94, 95, 96);      \
  GPUOPS_WGMMA(AS, 192, 96, 97, 98, 99, 100);     \
  GPUOPS_WGMMA(AS, 200, 100, 101, 102, 103, 104); \
  GPUOPS_WGMMA(AS, 208, 104, 105, 106, 107, 108); \
  GPUOPS_WGMMA(AS, 216, 108, 109, 110, 111, 112); \
  GPUOPS_WGMMA(AS, 224, 112, 113, 114, 115, 116); \
  GPUOPS_WGMMA(AS, 232, 116, 117, 118, 119, 120); \
  GPUOPS_WGMMA(AS, 240, 120, 121, 122, 123, 124); \
  GPUOPS_WGMMA(AS, 248, 124, 125, 126, 127, 128); \
  GPUOPS_WGMMA(AS, 256, 128, 129, 130, 131, 132);

// Starts sums = a b, or sums += a b if Adds, on the first Columns columns of an accumulator.
template <class T, int Columns, bool AIsKMajor, bool BIsKMajor, bool Adds = true>
GPUOPS_DEVICE void wgmma(float* sums, uint64_t a, uint64_t b) {
  GPUOPS_WGMMA_OF_EACH_WIDTH(GPUOPS_WGMMA_AS)
}

// Starts sums += a b for a K-major b. Each warp holds its 16 rows of a as mma.sync takes them, and
// must leave those registers alone until the product is done.
template <class T, int Columns>
GPUOPS_DEVICE void wgmma(float* sums, const uint32_t (&a)[4], uint64_t b) {
  GPUOPS_WGMMA_OF_EACH_WIDTH(GPUOPS_WGMMA_HELD_AS)
}

}  // namespace gpuops::kernels::sm90
