// Copies of a length that is fixed for a whole loop. Calling memcpy costs more than a short copy.
#pragma once

#include <cstring>

#include "base/word.h"
#include "cpu/simd/table.h"

namespace gpuops::cpu {

template <int Bytes>
struct ExactMover {
  void operator()(char* to, const char* from) const { std::memcpy(to, from, Bytes); }
};

// Any length from Bytes to twice that, as two moves that overlap.
template <int Bytes>
struct TwoEndedMover {
  int64_t second;

  void operator()(char* to, const char* from) const {
    std::memcpy(to, from, Bytes);
    std::memcpy(to + second, from + second, Bytes);
  }
};

// Any length from 16 bytes on. The last move overlaps the one before it.
struct LoopingMover {
  int64_t last;

  void operator()(char* to, const char* from) const {
    for (int64_t at = 0; at < last; at += kWidestWord) {
      std::memcpy(to + at, from + at, kWidestWord);
      asm("");  // keeps the compiler from calling memcpy after all
    }
    std::memcpy(to + last, from + last, kWidestWord);
  }
};

struct VectorMover {
  int64_t bytes;
  decltype(SimdTable::copy_vectors) copy;

  void operator()(char* to, const char* from) const { copy(to, from, bytes); }
};

struct LongMover {
  int64_t bytes;

  void operator()(char* to, const char* from) const { std::memcpy(to, from, bytes); }
};

// Up to here, memcpy spends too long on choosing its method, or on starting it.
constexpr int64_t kMaxVectorRun = 16 << 10;

// Calls visit(move), where move(to, from) copies `bytes` bytes.
template <class Visit>
void with_run_mover(int64_t bytes, Visit&& visit) {
  if (is_word_size(bytes)) {
    return with_word_type(bytes, [&](auto word) { visit(ExactMover<sizeof(word)>{}); });
  }
  if (bytes < 4) return visit(TwoEndedMover<2>{bytes - 2});
  if (bytes < 8) return visit(TwoEndedMover<4>{bytes - 4});
  if (bytes < 16) return visit(TwoEndedMover<8>{bytes - 8});
  if (bytes <= 32) return visit(TwoEndedMover<16>{bytes - 16});
  if (bytes <= 64) return visit(TwoEndedMover<32>{bytes - 32});
  if (bytes <= 128) return visit(LoopingMover{bytes - kWidestWord});
  if (bytes <= kMaxVectorRun) return visit(VectorMover{bytes, simd().copy_vectors});
  visit(LongMover{bytes});
}

}  // namespace gpuops::cpu
