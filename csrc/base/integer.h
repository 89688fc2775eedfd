// Integer arithmetic that host and device code share.
#pragma once

#include <cstdint>
#include <type_traits>

#if defined(__MUSACC__) || defined(__CUDACC__)
#define GPUOPS_HOST_DEVICE __attribute__((host)) __attribute__((device)) inline
#else
#define GPUOPS_HOST_DEVICE inline
#endif

namespace gpuops {

template <class A, class B>
GPUOPS_HOST_DEVICE constexpr std::common_type_t<A, B> ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

template <class A, class B>
GPUOPS_HOST_DEVICE constexpr std::common_type_t<A, B> round_up(A a, B b) {
  return ceil_div(a, b) * b;
}

// Device code cannot call std::min and std::max.
template <class A, class B>
GPUOPS_HOST_DEVICE constexpr std::common_type_t<A, B> smaller(A a, B b) {
  using Common = std::common_type_t<A, B>;
  return Common(a) < Common(b) ? a : b;
}

template <class A, class B>
GPUOPS_HOST_DEVICE constexpr std::common_type_t<A, B> larger(A a, B b) {
  using Common = std::common_type_t<A, B>;
  return Common(a) < Common(b) ? b : a;
}

// The least b with 2^b >= count.
constexpr int ceil_log2(uint64_t count) { return count <= 1 ? 0 : 64 - __builtin_clzll(count - 1); }

// The last of `count` items, in rising order of key(i), whose key is at most `target`.
template <class Key>
GPUOPS_HOST_DEVICE uint32_t last_at_most(uint32_t count, uint32_t target, Key key) {
  uint32_t found = 0;
  while (count > 1) {
    const uint32_t half = count / 2;
    if (key(found + half) <= target) found += half;
    count -= half;
  }
  return found;
}

// The same, for a thread that has nothing else to do. It loads seven keys at once, and so waits a
// third as often. Neither asks for key(0).
template <class Key>
GPUOPS_HOST_DEVICE uint32_t last_at_most_8ary(uint32_t count, uint32_t target, Key key) {
  uint32_t found = 0;
  while (count > 1) {
    const uint32_t gap = (count - 1) / 8 + 1;
    decltype(key(0)) keys[7];
    for (int i = 0; i < 7; ++i) keys[i] = key(found + smaller((i + 1) * gap, count - 1));
    uint32_t passed = 0;
    for (int i = 0; i < 7; ++i)
      passed = (i + 1) * gap < count && keys[i] <= target ? (i + 1) * gap : passed;
    found += passed, count = smaller(gap, count - passed);
  }
  return found;
}

// The widest load or store of one GPU thread, and of the baseline vector unit of a CPU.
constexpr int kWidestWord = 16;

// The least pitch for rows of `width` bytes that equals `pitch` modulo kWidestWord.
constexpr int64_t matching_pitch(int64_t width, int64_t pitch) {
  return width + ((pitch - width) & (kWidestWord - 1));
}

// The widest word, a power of two up to kWidestWord, that divides every value ORed into `bits`.
constexpr int widest_word(uint64_t bits) {
  bits |= kWidestWord;
  return static_cast<int>(bits & (~bits + 1));
}

GPUOPS_HOST_DEVICE uint64_t address_of(const void* pointer) {
  return reinterpret_cast<uintptr_t>(pointer);
}

struct Division {
  int64_t quotient, remainder;
};

// Dividing in 64 bits is slow on a GPU, and seldom needed.
GPUOPS_HOST_DEVICE Division divide(int64_t n, int64_t d) {
  const int64_t q = (n | d) >> 32 ? n / d : static_cast<uint32_t>(n) / static_cast<uint32_t>(d);
  return {q, n - q * d};
}

// Divides numbers under 2^31 by a fixed divisor with one multiplication and one shift.
struct FastDivider {
  uint32_t divisor;
  uint32_t magic;
  uint32_t shift;

  static FastDivider of(int64_t divisor) {
    const auto d = static_cast<uint64_t>(divisor);
    const int shift = ceil_log2(d);
    const uint64_t magic = (((uint64_t{1} << shift) - d) << 32) / d + 1;
    return {static_cast<uint32_t>(d), static_cast<uint32_t>(magic), static_cast<uint32_t>(shift)};
  }

  GPUOPS_HOST_DEVICE uint32_t divide(uint32_t n) const {
    return (static_cast<uint32_t>((uint64_t{n} * magic) >> 32) + n) >> shift;
  }
};

// Counts and byte offsets under this bound suit FastDivider and 32-bit kernel arithmetic.
constexpr int64_t kInt32Bound = int64_t{1} << 31;

}  // namespace gpuops
