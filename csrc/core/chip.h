// What the planners know of a GPU.
#pragma once

namespace gpuops {

// The limits of the smallest MUSA card, which every portable kernel keeps to.
constexpr int kPortableSharedBytes = 28 << 10;
constexpr int kPortableTableBytes = 2816;  // leaves room for other arguments under 3 KB

// CUDA 12.1 and later take 32,764 bytes of arguments. Launching takes longer the more is passed,
// so tables come in several sizes.
constexpr int kSmallTableBytes = 384;
constexpr int kMiddleTableBytes = 10 << 10;
constexpr int kLargeTableBytes = 32640;

struct Chip {
  int multiprocessors;
  int table_bytes;
  bool is_hopper;
};

}  // namespace gpuops
