// One operand's part of a stage: how cp.async fills it, and how ldmatrix reads it.
#pragma once

#include "kernels/common/indices.cuh"
#include "kernels/gemm/sm80/ptx.cuh"
#include "plan/gemm/sm80.h"

namespace gpuops::kernels::sm80 {

// Lines x kSm80StepK values, in rows that follow the operand's. A swizzle spreads eight rows of a
// 16-byte chunk over the banks.
template <int Lines, bool IsKMajor>
struct StageLayout {
  static constexpr int kRows = IsKMajor ? Lines : kSm80StepK;
  static constexpr int kChunks = (IsKMajor ? kSm80StepK : Lines) / 8, kRowBytes = 16 * kChunks;

  static GPUOPS_DEVICE uint32_t place(uint32_t row, uint32_t chunk) {
    return row * kRowBytes + (chunk ^ (IsKMajor ? row / 2 % 4 : row % 8)) * 16;
  }
};

// Where an operand's tile lies. `line_of` gives the line for one of the tile's, or -1 past the end.
// Where K is not contiguous, it is asked for the first of eight neighbours.
template <class LineOf>
struct TileSource {
  const char* data;
  int64_t pitch;  // in bytes
  int32_t lines;
  LineOf line_of;
};

// copy_last() takes the step that may be cut off by `end_k`. copy() takes a whole one, if it
// exists. Their row_of(i) is the stored row for k + i, or -1 for zeros.
template <int Lines, bool IsKMajor, int Threads, GemmOperand Which>
class StageCopier;

template <int Lines, int Threads, GemmOperand Which>
class StageCopier<Lines, true, Threads, Which> {
  using Layout = StageLayout<Lines, true>;
  static constexpr int kRowsAtOnce = Threads / Layout::kChunks, kCopies = Lines / kRowsAtOnce;

 public:
  template <class Source>
  GPUOPS_DEVICE StageCopier(const Source& source, const RowPicker& picker) {
    int32_t lines[kCopies];
#pragma unroll
    for (int i = 0; i < kCopies; ++i)
      lines[i] = source.line_of(threadIdx.x / Layout::kChunks + i * kRowsAtOnce);
    if (Which == kA && picker.has_index()) {
      int64_t index[kCopies];
      load_indices(
          index, picker.indices, [&](int i) { return lines[i] >= 0; },
          [&](int i) { return lines[i] * picker.stride; });
#pragma unroll
      for (int i = 0; i < kCopies; ++i)
        lines[i] = lines[i] < 0 ? -1 : picker.indices.row_of(index[i]);
    }
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      from_[i] = source.data + larger(lines[i], 0) * source.pitch + 16 * chunk();
      zeros_ |= (lines[i] < 0) << i;
    }
  }

  template <class RowOf>
  GPUOPS_DEVICE void copy_last(uint32_t stage, uint32_t k, int end_k, RowOf) const {
    const uint32_t bytes = 2 * smaller(larger(end_k - int(k) - 8 * chunk(), 0), 8);
#pragma unroll
    for (int i = 0; i < kCopies; ++i)
      cp_async(stage + place(i), from_[i] + 2 * k, zeros_ >> i & 1 ? 0 : bytes);
  }

  template <class RowOf>
  GPUOPS_DEVICE void copy(uint32_t stage, uint32_t k, bool exists, RowOf) const {
#pragma unroll
    for (int i = 0; i < kCopies; ++i)
      cp_async_whole_if(exists, stage + place(i), from_[i] + 2 * k, zeros_ >> i & 1);
  }

 private:
  static GPUOPS_DEVICE int chunk() { return threadIdx.x % Layout::kChunks; }

  static GPUOPS_DEVICE uint32_t place(int i) {
    return Layout::place(threadIdx.x / Layout::kChunks, chunk()) +
           i * kRowsAtOnce * Layout::kRowBytes;
  }

  const char* from_[kCopies];
  uint32_t zeros_ = 0;
};

template <int Lines, int Threads, GemmOperand Which>
class StageCopier<Lines, false, Threads, Which> {
  using Layout = StageLayout<Lines, false>;
  static constexpr int kRowsAtOnce = Threads / Layout::kChunks, kCopies = kSm80StepK / kRowsAtOnce;
  static_assert(kRowsAtOnce % 8 == 0, "a thread's copies share their swizzle");

 public:
  template <class Source>
  GPUOPS_DEVICE StageCopier(const Source& source, const RowPicker&) : pitch_(source.pitch) {
    const int32_t line = source.line_of(threadIdx.x % Layout::kChunks * 8);
    from_ = source.data + 2 * int64_t{larger(line, 0)};
    bytes_ = line < 0 ? 0 : 2 * smaller(source.lines - line, 8);
  }

  template <class RowOf>
  GPUOPS_DEVICE void copy_last(uint32_t stage, uint32_t k, int end_k, RowOf row_of) const {
    copy(stage, k, true, [=](int i) {
      const int32_t row = row_of(i);  // in every lane, since it may shuffle
      return int(k) + i < end_k ? row : -1;
    });
  }

  // An unsigned row is known to exist.
  template <class RowOf>
  GPUOPS_DEVICE void copy(uint32_t stage, uint32_t, bool exists, RowOf row_of) const {
    const int first = threadIdx.x / Layout::kChunks;
    stage += Layout::place(first, threadIdx.x % Layout::kChunks);
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const auto row = row_of(first + i * kRowsAtOnce);
      const bool is_zeros = std::is_signed_v<decltype(row)> && int32_t(row) < 0;
      cp_async_if(exists, stage + i * kRowsAtOnce * Layout::kRowBytes,
                  from_ + uint64_t{uint32_t(row)} * pitch_, is_zeros ? 0 : bytes_);
    }
  }

 private:
  const char* from_;
  uint32_t pitch_, bytes_;
};

// A warp's lines of one operand for 16 of K, in blocks of 16 lines.
template <int WarpLines>
struct OperandFragments {
  uint32_t at[WarpLines / 16][4];
};

// A block of a is one operand of mma(). A block of b is two, of eight lines each.
template <int Lines, bool IsKMajor, GemmOperand Which>
class OperandReader {
  using Layout = StageLayout<Lines, IsKMajor>;

 public:
  GPUOPS_DEVICE explicit OperandReader(int first_line) {
    const int low = lane() / 8 % 2, high = lane() / 16;
    const int line = first_line + 8 * (Which == kA ? low : high),
              k = 8 * (Which == kA ? high : low);
    first_ = IsKMajor ? Layout::place(line + lane() % 8, k / 8)
                      : Layout::place(k + lane() % 8, line / 8);
  }

  template <int WarpLines>
  GPUOPS_DEVICE void read(OperandFragments<WarpLines>& to, uint32_t stage, int half) const {
#pragma unroll
    for (int i = 0; i < WarpLines / 16; ++i) {
      const int down = IsKMajor ? i : half, along = IsKMajor ? half : i;
      ldmatrix<!IsKMajor>(to.at[i], stage + (first_ ^ 32 * along) + 16 * down * Layout::kRowBytes);
    }
  }

 private:
  uint32_t first_;
};

}  // namespace gpuops::kernels::sm80
