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

  // Without an index.
  static GPUOPS_DEVICE ThreadRows between(uint32_t first, uint32_t end) {
    ThreadRows rows;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const uint32_t position = first + threadIdx.x / 8 + i * kRowsPerCopy;
      rows.at[i] = position < end ? int32_t(position) : -1;
    }
    return rows;
  }
};

// The stored rows at one position after another, for a warp. An index takes longer to load than a
// step takes, so each lane loads a few for the whole warp, well before their use.
class RowStream {
 public:
  // Positions from `end` on name no row, so nothing of the next group is read.
  GPUOPS_DEVICE RowStream(const RowPicker& picker, uint32_t first, uint32_t end)
      : picker_(picker),
        end_(end),
        position_(first + lane() / 4 * kRowsPerCopy + threadIdx.x / kWarp * 4 + lane() % 4) {
    load();
  }

  // Those of the Rows positions that come after `taken` others. Each call moves on by Rows.
  template <int Rows>
  GPUOPS_DEVICE ThreadRows<Rows> next(uint32_t taken) {
    if (taken % kSpan == 0) {
#pragma unroll
      for (int i = 0; i < kHeld; ++i) rows_[i] = loaded_row(i);
      position_ += kSpan;
      load();
    }
    const int32_t held = taken % kSpan < kWarpGroup ? rows_[0] : rows_[1];
    ThreadRows<Rows> found;
#pragma unroll
    for (int i = 0; i < found.kCount; ++i)
      found.at[i] = __shfl_sync(~0u, held, taken % kWarpGroup / 4 + 4 * i + lane() / 8);
    return found;
  }

 private:
  static constexpr int kHeld = 2, kSpan = kHeld * kWarpGroup;

  GPUOPS_DEVICE void load() {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const uint32_t position = position_ + i * kWarpGroup;
      if (position >= end_ || !picker_.has_index()) continue;
      const auto* words =
          reinterpret_cast<const int32_t*>(picker_.indices.data + position * picker_.stride);
      low_[i] = words[0], high_[i] = words[picker_.indices.is_int64];
    }
  }

  GPUOPS_DEVICE int32_t loaded_row(int i) const {
    const uint32_t position = position_ + i * kWarpGroup;
    if (position >= end_) return -1;
    if (!picker_.has_index()) return position;
    const uint64_t both = uint64_t(uint32_t(high_[i])) << 32 | uint32_t(low_[i]);
    return picker_.indices.row_of(picker_.indices.is_int64 ? int64_t(both) : low_[i]);
  }

  const RowPicker& picker_;
  const uint32_t end_;
  uint32_t position_;
  int32_t low_[kHeld] = {}, high_[kHeld] = {}, rows_[kHeld] = {};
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

  // Starts copying Boxes times 64 values of each row, from `column` on. Past the width they are
  // zeros. Four warps must keep up with the tensor cores, so whole boxes share their addresses.
  template <int Boxes, int Rows>
  GPUOPS_DEVICE void copy(uint32_t to, const ThreadRows<Rows>& rows, int column, int part) const {
    const bool are_whole = column + 64 * Boxes <= width;
    column += threadIdx.x % 8 * 8;
    const char* const first = data + part * part_bytes + 2 * int64_t{column};
    const auto from = [&](int i, int box) {
      return first + uint64_t{uint32_t(rows.at[i])} * row_bytes + 128 * box;
    };
    to += swizzled(threadIdx.x / 8, threadIdx.x % 8);
    const auto place = [&](int i, int box) { return to + (box * Rows + i * kRowsPerCopy) * 128; };
    if (are_whole) {
#pragma unroll
      for (int i = 0; i < rows.kCount * Boxes; ++i)
        cp_async_whole_if(true, place(i / Boxes, i % Boxes), from(i / Boxes, i % Boxes),
                          rows.at[i / Boxes] < 0);
      return;
    }
#pragma unroll 1
    for (int box = 0; box < Boxes; ++box) {
      const uint32_t bytes = 2 * smaller(larger(width - column - 64 * box, 0), 8);
#pragma unroll
      for (int i = 0; i < rows.kCount; ++i)
        cp_async(place(i, box), from(i, box), rows.at[i] < 0 ? 0 : bytes);
    }
  }
};

}  // namespace gpuops::kernels::sm90
