// TMA cannot gather, so the producer warpgroup copies rows into a stage itself, in the
// same swizzled layout. Eight threads take the 128 bytes of one row.
#pragma once

#include "kernels/gemm/sm90/launch.h"
#include "kernels/gemm/sm90/wgmma.cuh"

namespace gpuops::kernels::sm90 {

// Rows that the warpgroup copies with one instruction.
constexpr int kRowsPerCopy = kWarpGroup / 8;

// The stored rows that one thread copies, of Rows in all. -1 stands for zeros.
template <int Rows>
struct ThreadRows {
  static constexpr int kCount = Rows / kRowsPerCopy;
  int32_t at[kCount];
};

// The indices of those rows. They are apart, so that they can be loaded well before their use.
template <int Rows>
struct ThreadIndices {
  int64_t at[ThreadRows<Rows>::kCount];

  // Positions from `end` on get an index that names no row, so nothing of the next group is read.
  GPUOPS_DEVICE ThreadIndices(const RowPicker& picker, uint32_t first, uint32_t end) {
    const auto read = [&](auto index_at) {
#pragma unroll
      for (int i = 0; i < ThreadRows<Rows>::kCount; ++i) {
        const uint32_t position = first + threadIdx.x / 8 + i * kRowsPerCopy;
        at[i] = position < end ? int64_t{index_at(position)} : INT64_MIN;
      }
    };
    const auto address = [&](uint32_t position) {
      return picker.indices.data + position * picker.stride;
    };
    if (!picker.has_index()) {
      read([](uint32_t position) { return position; });
    } else if (picker.indices.is_int64) {
      read([&](uint32_t position) { return *reinterpret_cast<const int64_t*>(address(position)); });
    } else {
      read([&](uint32_t position) { return *reinterpret_cast<const int32_t*>(address(position)); });
    }
  }

  GPUOPS_DEVICE ThreadRows<Rows> rows(const RowPicker& picker) const {
    ThreadRows<Rows> found;
#pragma unroll
    for (int i = 0; i < found.kCount; ++i) {
      found.at[i] = static_cast<int32_t>(picker.has_index() ? picker.indices.row_of(at[i])
                                                            : larger(at[i], -1));
    }
    return found;
  }
};

struct RowCopier {
  const char* data;
  int64_t part_bytes;
  uint32_t row_bytes;
  int32_t width;

  static RowCopier of(const Operand& operand) {
    return {operand.data, 2 * operand.part_stride, static_cast<uint32_t>(2 * operand.pitch),
            static_cast<int32_t>(operand.is_k_major ? operand.k : operand.lines)};
  }

  // Starts copying 64 values of each row, from `column` on. Past the width they are zeros.
  template <int Rows>
  GPUOPS_DEVICE void copy(uint32_t to, const ThreadRows<Rows>& rows, int column, int part) const {
    column += threadIdx.x % 8 * 8;
    const uint32_t bytes = 2 * smaller(larger(width - column, 0), 8);
    const char* const from = data + part * part_bytes + (bytes ? 2 * column : 0);
    to += swizzled(threadIdx.x / 8, threadIdx.x % 8);
#pragma unroll
    for (int i = 0; i < rows.kCount; ++i) {
      cp_async(to + i * kRowsPerCopy * 128,
               from + uint64_t{uint32_t(larger(rows.at[i], 0))} * row_bytes,
               rows.at[i] < 0 ? 0 : bytes);
    }
  }
};

}  // namespace gpuops::kernels::sm90
