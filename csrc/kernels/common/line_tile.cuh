// Moves rows of any alignment between global and shared memory, as whole vectors but for their
// ends.
#pragma once

#include "base/word.h"
#include "kernels/common/vendor.h"
#include "plan/copy/slots.h"

namespace gpuops::kernels {

// Vectors that a thread loads before it uses the first.
constexpr int kTileBatch = 3;

// The tile's rows in shared memory start at the same offsets modulo 16 as in global memory.
struct LineTile {
  char* shared;
  char* global;
  int64_t global_pitch;
  uint32_t pitch, rows, width;
};

template <bool ToShared, class T>
GPUOPS_DEVICE void exchange(char* shared, char* global) {
  *reinterpret_cast<T*>(ToShared ? shared : global) =
      *reinterpret_cast<T*>(ToShared ? global : shared);
}

template <class Word, bool ToShared>
GPUOPS_DEVICE void move_lines(const LineTile& tile) {
  // Rows with nothing between them are one long line.
  const bool is_dense = tile.global_pitch == tile.width;
  const uint32_t lines = is_dense ? 1 : tile.rows;
  const uint32_t bytes = is_dense ? tile.rows * tile.width : tile.width;
  const auto head_of = [&tile](uint32_t line) {
    return static_cast<uint32_t>(0 - address_of(tile.shared + line * tile.pitch)) % kWidestWord;
  };

  const uint32_t per_line = bytes / kWidestWord;
  for (uint32_t first = threadIdx.x; first < lines * per_line; first += kTileBatch * kCopyThreads) {
    Word16 held[kTileBatch] = {};
    char* target[kTileBatch] = {};
#pragma unroll
    for (int b = 0; b < kTileBatch; ++b) {
      const uint32_t v = first + b * kCopyThreads, line = is_dense ? 0 : v / per_line;
      const uint32_t at = head_of(line) + (v - line * per_line) * kWidestWord;
      if (line >= lines || at + kWidestWord > bytes) continue;
      char* const shared = tile.shared + line * tile.pitch + at;
      char* const global = tile.global + line * tile.global_pitch + at;
      held[b] = *reinterpret_cast<Word16*>(ToShared ? global : shared);
      target[b] = ToShared ? shared : global;
    }
#pragma unroll
    for (int b = 0; b < kTileBatch; ++b) {
      if (target[b]) *reinterpret_cast<Word16*>(target[b]) = held[b];
    }
  }

  // The words before each line's first vector, and after its last.
  constexpr uint32_t kPerEnd = kWidestWord / sizeof(Word);
  for (uint32_t e = threadIdx.x; kPerEnd > 1 && e < lines * 2 * kPerEnd; e += kCopyThreads) {
    const uint32_t line = e / (2 * kPerEnd), head = smaller(head_of(line), bytes);
    const bool is_tail = e / kPerEnd % 2;
    const uint32_t at =
        e % kPerEnd * sizeof(Word) + (is_tail ? bytes - (bytes - head) % kWidestWord : 0);
    if (at >= (is_tail ? bytes : head)) continue;
    exchange<ToShared, Word>(tile.shared + line * tile.pitch + at,
                             tile.global + line * tile.global_pitch + at);
  }
}

}  // namespace gpuops::kernels
