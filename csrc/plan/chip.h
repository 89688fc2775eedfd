// What the planners know of a GPU.
#pragma once

#include "plan/gemm/route.h"
#include "plan/gemm/tuning.h"

namespace gpuops {

// The limits of the smallest MUSA card, which every portable kernel keeps to.
constexpr int kPortableSharedBytes = 28 << 10;
constexpr int kPortableTableBytes = 2816;  // leaves room for other arguments under 3 KB

// Launching takes longer the more is passed, so tables come in several sizes.
constexpr int kSmallTableBytes = 384;
constexpr int kMiddleTableBytes = 10 << 10;
constexpr int kLargeTableBytes = 32640;

// 32,764 bytes of arguments need both a toolkit and a driver for CUDA 12.1 or later.
constexpr int max_cuda_table_bytes(int version) {
  return version >= 12010 ? kLargeTableBytes : kPortableTableBytes;
}

// The folder of kernels/gemm that has a chip's best products.
enum class GemmFamily : uint8_t { kSimt, kSm80, kSm90 };

// By default, a chip that runs only the portable kernels.
struct Chip {
  int sm_count;
  int table_bytes = kPortableTableBytes;
  int dynamic_shared_bytes = 0;  // what one block may ask for
  GemmFamily family = GemmFamily::kSimt;
  // It ranks plans on any chip, but predicts times only on the class that it was measured on.
  const GemmTuning* tuning = &kH100Tuning;
  bool is_measured = false;
  int64_t l2_bytes = 0;  // 0 if unknown
  int generation = 0;    // the major number of a CUDA chip's capability
  ForcedGemmPlan forced;
};

// What the build has for a CUDA chip.
struct CudaCode {
  int version;    // the lower of the toolkit's and the driver's
  int built_for;  // the capability that the kernels were compiled for, which may be an older one
  bool has_sm90a;
};

// A capability is 90 for 9.0.
inline Chip describe_cuda_chip(int capability, int sm_count, int shared_bytes, CudaCode code) {
  Chip chip{sm_count, max_cuda_table_bytes(code.version), shared_bytes};
  chip.generation = capability / 10;
  if (code.built_for >= 80) chip.family = GemmFamily::kSm80;
  if (capability == 90 && code.has_sm90a) {
    chip.family = GemmFamily::kSm90;
    // The smallest H100 has six sevenths of the SMs. An H20 has far fewer, and slow tensor cores.
    chip.is_measured = 7 * sm_count >= 6 * kH100Tuning.sm_count;
  }
  return chip;
}

}  // namespace gpuops
