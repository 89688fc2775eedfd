// Writes rows of 16-bit values from shared memory to any address. Stores that cover part of a
// sector are slow, so each row is shifted until a warp writes all but its ends as aligned vectors.
#pragma once

#include "base/word.h"
#include "kernels/gemm/sm90/ptx.cuh"
#include "plan/gemm/gemm.h"

namespace gpuops::kernels::sm90 {

// Up to eight rows of up to 256 values.
struct StagedRows {
  const char* buffer;
  int rows, columns;

  // Where 16-byte chunk `chunk` of a row lies. The swizzle spreads a column over the banks.
  static GPUOPS_DEVICE uint32_t place(uint32_t row, uint32_t chunk) {
    return row * 512 + (chunk ^ row) * 16;
  }

  GPUOPS_DEVICE void write(uint16_t* corner, const Matrix& c) const {
    if (c.column_stride != 1) {
#pragma unroll 1
      for (int r = 0; r < rows; ++r) {
        for (int i = lane(); i < columns; i += kWarp)
          corner[r * c.row_stride + i * c.column_stride] = value(r, i);
      }
      return;
    }
#pragma unroll 4
    for (int r = 0; r < 8; ++r) {
      uint16_t* const to = corner + r * c.row_stride;
      const int head = head_of(to), first = head + 8 * lane();
      const Word16 vector = shifted(chunk(r, lane()), chunk(r, (lane() + 1) % kWarp), head);
      if (r < rows && first + 8 <= columns) *reinterpret_cast<Word16*>(to + first) = vector;
    }
    // Sixteen lanes take the two ends of one row.
#pragma unroll
    for (int r = lane() / 16, pair = 0; pair < 4; ++pair, r += 2) {
      uint16_t* const to = corner + r * c.row_stride;
      const int head = smaller(head_of(to), columns);
      const bool is_tail = lane() / 8 % 2;
      const int i = lane() % 8 + (is_tail ? columns - (columns - head) % 8 : 0);
      if (r < rows && i < (is_tail ? columns : head)) to[i] = value(r, i);
    }
  }

 private:
  // The values before the first aligned vector.
  static GPUOPS_DEVICE int head_of(const uint16_t* row) {
    return uint32_t(0 - address_of(row)) % kWidestWord / 2;
  }

  GPUOPS_DEVICE Word16 chunk(int row, int number) const {
    return *reinterpret_cast<const Word16*>(buffer + place(row, number));
  }

  GPUOPS_DEVICE uint16_t value(uint32_t row, uint32_t column) const {
    return *reinterpret_cast<const uint16_t*>(buffer + place(row, column / 8) + column % 8 * 2);
  }

  // Values `shift` to `shift` + 7 of the sixteen.
  static GPUOPS_DEVICE Word16 shifted(Word16 low, Word16 high, int shift) {
    uint32_t words[8] = {low.at[0],  low.at[1],  low.at[2],  low.at[3],
                         high.at[0], high.at[1], high.at[2], high.at[3]};
#pragma unroll
    for (int i = 0; i < 6; ++i) words[i] = shift & 4 ? words[i + 2] : words[i];
#pragma unroll
    for (int i = 0; i < 5; ++i) words[i] = shift & 2 ? words[i + 1] : words[i];
    Word16 result;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      result.at[i] = __funnelshift_r(words[i], words[i + 1], shift % 2 * 16);
    return result;
  }
};

}  // namespace gpuops::kernels::sm90
