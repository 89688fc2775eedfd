// What the planners know of a GPU.
#pragma once

namespace gpuops {

// The limits of the smallest MUSA card, which every portable kernel keeps to.
constexpr int kPortableSharedBytes = 28 << 10;
constexpr int kPortableTableBytes = 2816;  // leaves room for other arguments under 3 KB

// Launching takes longer the more is passed, so tables come in several sizes.
constexpr int kSmallTableBytes = 384;
constexpr int kMiddleTableBytes = 10 << 10;
constexpr int kLargeTableBytes = 32640;

// 32,764 bytes of arguments need both a toolkit and a driver for CUDA 12.1 or later.
constexpr int most_cuda_table_bytes(int version) {
  return version >= 12010 ? kLargeTableBytes : kPortableTableBytes;
}

struct Chip {
  int SMs;
  int table_bytes;
  bool is_hopper;
  // What one block may ask for. 0 where only the portable kernels run.
  int dynamic_shared_bytes = 0;
};

}  // namespace gpuops
