// Copies that reorder words within vectors: transposes, steps and planes.
#pragma once

#include "cpu/simd/vector.h"

namespace gpuops::cpu {
namespace {

template <int Bytes>
using Unsigned = std::conditional_t<
    Bytes == 1, uint8_t,
    std::conditional_t<Bytes == 2, uint16_t, std::conditional_t<Bytes == 4, uint32_t, uint64_t>>>;

// a[first], b[first], a[first + 1], b[first + 1], ...
template <int First, class V, size_t... Lane>
GPUOPS_INLINE V interleave(V a, V b, std::index_sequence<Lane...>) {
  constexpr int kCount = sizeof...(Lane);
#ifdef __clang__
  return __builtin_shufflevector(a, b, (First + Lane / 2 + Lane % 2 * kCount)...);
#else
  return __builtin_shuffle(a, b, V{(First + Lane / 2 + Lane % 2 * kCount)...});
#endif
}

// Transposes a square in registers: log2(side) perfect shuffles of its rows.
template <class Row, int Side>
GPUOPS_INLINE void transpose_rows(Row (&rows)[Side]) {
  constexpr std::make_index_sequence<Side> lanes;
  constexpr int kRounds = ceil_log2(Side);
#pragma GCC unroll 4
  for (int round = 0; round < kRounds; ++round) {
    Row next[Side];
#pragma GCC unroll 8
    for (int r = 0; r < Side / 2; ++r) {
      next[2 * r] = interleave<0>(rows[r], rows[r + Side / 2], lanes);
      next[2 * r + 1] = interleave<Side / 2>(rows[r], rows[r + Side / 2], lanes);
    }
#pragma GCC unroll 16
    for (int r = 0; r < Side; ++r) rows[r] = next[r];
  }
}

// AVX-512 interleaves whole vectors of these words in one instruction. Otherwise rows are 16 bytes.
template <int Word>
constexpr bool kTransposesVectors = kVectorBytes == 64 && (Word == 4 || Word == 8);

template <int Word>
GPUOPS_INLINE void transpose_square(char* to, int64_t to_pitch, const char* from,
                                    int64_t from_pitch) {
  using Row = Vector<Unsigned<Word>, 16>;
  Row rows[16 / Word];
  for (int r = 0; r < 16 / Word; ++r) rows[r] = load_bits<Row>(from + r * from_pitch);
  transpose_rows(rows);
  for (int r = 0; r < 16 / Word; ++r) store_bits(to + r * to_pitch, rows[r]);
}

#if GPUOPS_VECTOR_BYTES == 32
// Two squares of 4-byte words, one above the other. AVX2 shuffles each in its half of a vector.
GPUOPS_INLINE void transpose_two_squares(char* to, int64_t to_pitch, const char* from,
                                         int64_t from_pitch) {
  __m256 rows[4];
  for (int r = 0; r < 4; ++r) {
    rows[r] = _mm256_set_m128(load_bits<__m128>(from + (r + 4) * from_pitch),
                              load_bits<__m128>(from + r * from_pitch));
  }
  for (int round = 0; round < 2; ++round) {
    const __m256 next[4] = {
        _mm256_unpacklo_ps(rows[0], rows[2]), _mm256_unpackhi_ps(rows[0], rows[2]),
        _mm256_unpacklo_ps(rows[1], rows[3]), _mm256_unpackhi_ps(rows[1], rows[3])};
    for (int r = 0; r < 4; ++r) rows[r] = next[r];
  }
  for (int r = 0; r < 4; ++r) store_bits(to + r * to_pitch, rows[r]);
}
#endif

// Up to a square of whole vectors.
template <class Word>
GPUOPS_INLINE void transpose_vectors(char* to, int64_t to_pitch, const char* from,
                                     int64_t from_pitch, int64_t rows, int64_t columns) {
  Vector<Word> square[kLanes<Word>];
#pragma GCC unroll 16
  for (int r = 0; r < kLanes<Word>; ++r) {
    square[r] = load_first(reinterpret_cast<const Word*>(from + smaller(r, rows - 1) * from_pitch),
                           columns);
  }
  transpose_rows(square);
#pragma GCC unroll 16
  for (int c = 0; c < kLanes<Word>; ++c) {
    if (c < columns) store_first(reinterpret_cast<Word*>(to + c * to_pitch), rows, square[c]);
  }
}

// Reads a few source rows at a time from end to end, so `to` should lie in L1.
template <int Word>
GPUOPS_INLINE void transpose(char* to, int64_t to_pitch, const char* from, int64_t from_pitch,
                             int64_t rows, int64_t columns) {
  if constexpr (kTransposesVectors<Word>) {
    constexpr int kSide = kVectorBytes / Word;
    for (int64_t r = 0; r < rows; r += kSide) {
      for (int64_t c = 0; c < columns; c += kSide) {
        transpose_vectors<Unsigned<Word>>(to + c * to_pitch + r * Word, to_pitch,
                                          from + r * from_pitch + c * Word, from_pitch,
                                          smaller(kSide, rows - r), smaller(kSide, columns - c));
      }
    }
    return;
  }
  constexpr int kSide = 16 / Word;
  const int64_t square_rows = Word < 16 ? rows / kSide * kSide : 0;
  const int64_t square_columns = columns / kSide * kSide;
  if constexpr (Word < 16) {
    int64_t r = 0;
#if GPUOPS_VECTOR_BYTES == 32
    for (; Word == 4 && r + 2 * kSide <= rows; r += 2 * kSide) {
      for (int64_t c = 0; c < square_columns; c += kSide) {
        transpose_two_squares(to + c * to_pitch + r * Word, to_pitch,
                              from + r * from_pitch + c * Word, from_pitch);
      }
    }
#endif
    for (; r < square_rows; r += kSide) {
      for (int64_t c = 0; c < square_columns; c += kSide) {
        transpose_square<Word>(to + c * to_pitch + r * Word, to_pitch,
                               from + r * from_pitch + c * Word, from_pitch);
      }
    }
  }
  for (int64_t r = square_columns == columns ? square_rows : 0; r < rows; ++r) {
    for (int64_t c = r < square_rows ? square_columns : 0; c < columns; ++c) {
      __builtin_memcpy(to + c * to_pitch + r * Word, from + r * from_pitch + c * Word, Word);
    }
  }
}

// Goes through a buffer: rows whose pitch is a power of two would evict one another from the cache
// while they were half written.
template <int Word>
void transpose_buffered(const TransposeTile& tile) {
  constexpr int64_t kSide = transpose_tile_side(Word), kPitch = kSide * Word;
  alignas(kCacheLine) char buffer[kSide * kPitch];
  for (int64_t r = 0; r < tile.rows; ++r) prefetch(tile.from + r * tile.from_pitch, kPitch);
  transpose<Word>(buffer, kPitch, tile.from, tile.from_pitch, tile.rows, tile.columns);
  for (int64_t c = 0; c < tile.columns; ++c) {
    char* to = tile.to + c * tile.to_pitch;
    if (tile.rows == kSide) {
      __builtin_memcpy(to, buffer + c * kPitch, kPitch);
    } else {
      __builtin_memcpy(to, buffer + c * kPitch, tile.rows * Word);
    }
  }
}

inline void transpose_tile(const TransposeTile& tile) {
  with_word_type(tile.word, [&](auto word) { transpose_buffered<sizeof(word)>(tile); });
}

// At least one vector. The stores are aligned, but for the first and the last, which overlap
// others.
inline void copy_vectors(char* to, const char* from, int64_t bytes) {
  const auto move = [=](int64_t at) { store_bits(to + at, load_bits<Vector<char>>(from + at)); };
  const int64_t last = bytes - kVectorBytes;
  move(0);
#pragma GCC unroll 2
  for (int64_t at = kVectorBytes - address_of(to) % kVectorBytes; at < last; at += kVectorBytes) {
    move(at);
    asm("");  // keeps the compiler from calling memcpy after all
  }
  move(last);
}

template <int Bytes, int Step>
void copy_every(const SteppedLine& line) {
  typedef Unsigned<Bytes> Word __attribute__((aligned(1)));
  Word* const to = reinterpret_cast<Word*>(line.to);
  const Word* const from = reinterpret_cast<const Word*>(line.from);
  const Word first = *from;
  const int64_t count = line.count;
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) to[i] = Step == 0 ? first : from[i * Step];
}

inline void copy_stepped(const SteppedLine& line) {
  with_word_type(line.word, [&](auto word) {
    constexpr int kBytes = smaller(sizeof(word), 8);
    (line.step == 0 ? copy_every<kBytes, 0> : copy_every<kBytes, 2>)(line);
  });
}

// Plain loops, which compilers vectorise into shuffles once the number of planes is a constant.
template <int Bytes, int Planes>
void shuffle_planes(const Interleave& interleave, CopyDirection direction, int64_t begin,
                    int64_t end) {
  typedef Unsigned<Bytes> Word __attribute__((aligned(1)));
  Word* const whole = reinterpret_cast<Word*>(interleave.whole);
  Word* planes[Planes];
  for (int p = 0; p < Planes; ++p) planes[p] = reinterpret_cast<Word*>(interleave.strands[p].data);
  if (direction == CopyDirection::kSplit) {
#pragma omp simd
    for (int64_t i = begin; i < end; ++i) {
#pragma GCC unroll 4
      for (int p = 0; p < Planes; ++p) planes[p][i] = whole[i * Planes + p];
    }
  } else {
#pragma omp simd
    for (int64_t i = begin; i < end; ++i) {
#pragma GCC unroll 4
      for (int p = 0; p < Planes; ++p) whole[i * Planes + p] = planes[p][i];
    }
  }
}

inline void copy_planes(const Interleave& interleave, CopyDirection direction, int64_t begin,
                        int64_t end) {
  with_word_type(interleave.strands[0].width, [&](auto word) {
    constexpr int kBytes = smaller(sizeof(word), 8);
    const size_t count = interleave.strands.size();
    (count == 2   ? shuffle_planes<kBytes, 2>
     : count == 3 ? shuffle_planes<kBytes, 3>
                  : shuffle_planes<kBytes, kMaxPlanes>)(interleave, direction, begin, end);
  });
}

}  // namespace
}  // namespace gpuops::cpu
