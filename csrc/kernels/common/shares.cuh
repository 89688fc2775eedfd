// How a thread finds and moves its shares of runs. Copies and gathers both use it.
#pragma once

#include "base/word.h"
#include "kernels/common/vendor.h"
#include "plan/copy/slots.h"

namespace gpuops::kernels {

// Adds the byte offsets of Count points, in each operand, along `axes`. It uses up `points`.
template <int Count, size_t Operands>
GPUOPS_DEVICE void add_offsets(uint32_t (&offsets)[Count][Operands], uint32_t (&points)[Count],
                               const Axis32<Operands>* axes, int rank) {
#pragma unroll 1
  for (int a = 0; a < rank; ++a) {
    const Axis32<Operands> axis = axes[a];
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const uint32_t outer = axis.size.divide(points[i]);
      const uint32_t coordinate = points[i] - outer * axis.size.divisor;
      points[i] = outer;
#pragma unroll
      for (size_t o = 0; o < Operands; ++o) offsets[i][o] += coordinate * axis.stride[o];
    }
  }
}

// The shares of one thread. Neighbouring threads take neighbouring shares.
template <int Count, size_t Operands>
struct Shares {
  uint32_t first, total;
  uint32_t number[Count];  // within the run
  uint32_t offset[Count][Operands] = {};

  // Axis 0 is the run's.
  GPUOPS_DEVICE Shares(uint32_t block, uint32_t shares, const Axis32<Operands>* axes, int rank)
      : first(block * (Count * kCopyThreads) + threadIdx.x), total(shares) {
    const FastDivider per_run = axes[0].size;
    uint32_t runs[Count];
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      runs[i] = per_run.divide(first + i * kCopyThreads);
      number[i] = first + i * kCopyThreads - runs[i] * per_run.divisor;
    }
    add_offsets(offset, runs, axes + 1, rank - 1);
  }

  GPUOPS_DEVICE bool has(int i) const { return first + i * kCopyThreads < total; }
};

// Loading and storing are apart so that a thread can have all its loads in flight at once.
template <class Word>
struct WordShare {
  static constexpr int kPerThread = RunCut{sizeof(Word), false}.shares_per_thread();
  Word value = {};

  GPUOPS_DEVICE void load(const char*, const char* from, uint32_t number, uint32_t) {
    value = reinterpret_cast<const Word*>(from)[number];
  }

  GPUOPS_DEVICE void store(char* to, uint32_t number, uint32_t) const {
    reinterpret_cast<Word*>(to)[number] = value;
  }
};

template <class Word>
struct SlotShare {
  static constexpr int kPerThread = RunCut{sizeof(Word), true}.shares_per_thread();
  static constexpr int kWords = kWidestWord / sizeof(Word);
  Pack<Word, kWords> value = {};

  // Where the slot starts in the run: before it, for the first slot of a misaligned run.
  static GPUOPS_DEVICE int32_t start(const char* to, uint32_t number) {
    return number * kWidestWord - static_cast<uint32_t>(address_of(to) % kWidestWord);
  }

  static GPUOPS_DEVICE bool holds(int32_t start, int word, uint32_t run) {
    return static_cast<uint32_t>(start + word * int{sizeof(Word)}) < run;
  }

  GPUOPS_DEVICE void load(const char* to, const char* from, uint32_t number, uint32_t run) {
    const int32_t at = start(to, number);
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      if (holds(at, w, run)) value.at[w] = reinterpret_cast<const Word*>(from + at)[w];
    }
  }

  GPUOPS_DEVICE void store(char* to, uint32_t number, uint32_t run) const {
    const int32_t at = start(to, number);
    if (holds(at, 0, run) && holds(at, kWords - 1, run)) {
      *reinterpret_cast<Word16*>(to + at) = bit_cast<Word16>(value);
      return;
    }
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      if (holds(at, w, run)) reinterpret_cast<Word*>(to + at)[w] = value.at[w];
    }
  }
};

// Calls visit(Share{}) with the type of share that `cut` names.
template <class Visit>
void with_share_type(RunCut cut, Visit&& visit) {
  if (cut.in_slots)
    return cut.word == 1 ? visit(SlotShare<uint8_t>{}) : visit(SlotShare<uint16_t>{});
  with_word_type(cut.word, [&](auto word) { visit(WordShare<decltype(word)>{}); });
}

}  // namespace gpuops::kernels
