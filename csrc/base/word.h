// The untyped words that copies move.
#pragma once

#include <type_traits>

#include "base/integer.h"

namespace gpuops {

// Count values that load and store as one.
template <class T, int Count>
struct alignas(sizeof(T) * Count) Pack {
  T at[Count];
};

using Word16 = Pack<uint32_t, 4>;

// How to hold a vector while it loads. Unpacking its halves at once would wait for it.
template <class Values>
using BitsOf = std::conditional_t<sizeof(Values) == sizeof(Word16), Word16, Values>;

// Calls visit(Word{}) with a type of 1, 2, 4, 8 or 16 bytes.
template <class Visit>
auto with_word_type(int64_t bytes, Visit&& visit) {
  if (bytes == 1) return visit(uint8_t{});
  if (bytes == 2) return visit(uint16_t{});
  if (bytes == 4) return visit(uint32_t{});
  if (bytes == 8) return visit(uint64_t{});
  return visit(Word16{});
}

constexpr bool is_word_size(int64_t bytes) { return bytes == widest_word(bytes); }

}  // namespace gpuops
