// Takes a tile through the epilogue, and writes it. Each warp handles its own 16 rows, so warps
// never wait for one another.
#pragma once

#include "kernels/gemm/epilogue.cuh"
#include "kernels/gemm/sm90/launch.h"
#include "kernels/gemm/sm90/pipeline.cuh"
#include "kernels/gemm/sm90/staged_rows.cuh"

namespace gpuops::kernels::sm90 {

// Where a tile goes.
struct OutputTile {
  Matrix c, bias;
  int32_t row, column;          // of the tile's corner
  int32_t end_row, end_column;  // nothing is written from here on
  const CUtensorMap* map;       // null if TMA cannot write c
  int32_t batch_inner, batch_outer;
  // c is float32, with rows padded to pairs: partial sums, or an unrounded result.
  bool holds_accumulators;
  uint32_t* needs_repair;
  int32_t split;
};

// Where the columns of a product's tiles lie. A gated tile takes half of its columns from each half
// of b, which is read as it is stored.
struct ColumnTiling {
  int32_t per_tile, end;  // of what is stored
  int32_t half_gap;       // for MappedOperand::load; 0 unless gated

  template <class Tile>
  static ColumnTiling of(int64_t n, const Fusion& fusion) {
    const auto width = static_cast<int32_t>(fusion.width(n));
    return width == n ? ColumnTiling{Tile::kColumns, width, 0}
                      : ColumnTiling{Tile::kColumns / 2, width, width};
  }

  uint32_t tiles() const { return ceil_div(end, per_tile); }
};

// A warp's 16 rows of 64 columns, on their way through a buffer in shared memory.
template <class T>
struct StagedBox {
  char* buffer;

  // Takes the 32 results of each lane from `first` on.
  GPUOPS_DEVICE void stage(Results<float> results, int first = 0) const {
#pragma unroll
    for (int group = 0; group < kBoxColumns / 16; ++group, first += 8) {
      stmatrix(shared_address(buffer) + swizzled(lane() % 16, 2 * group + lane() / 16),
               {results.pair<T>(first), results.pair<T>(first + 2), results.pair<T>(first + 4),
                results.pair<T>(first + 6)});
    }
  }

  // To aligned rows, as far as the tile goes. Eight lanes take a row.
  GPUOPS_DEVICE void write(T* tensor, int64_t pitch, int row, int column,
                           const OutputTile& to) const {
    column += lane() % 8 * 8;
#pragma unroll
    for (int first = 0; first < kWarpRows; first += 4) {
      const int r = first + lane() / 8;
      const Word16 vector = *reinterpret_cast<const Word16*>(buffer + swizzled(r, lane() % 8));
      if (row + r < to.end_row && column < to.end_column)
        store_once(tensor + (row + r) * pitch + column, vector);
    }
  }
};

template <class Tile>
class TileStore {
  using T = typename Tile::Result;
  using TileAccumulator = Accumulator<Tile::kColumns>;
  static constexpr int kBoxes = Tile::kColumns / kBoxColumns, kPerBox = kBoxColumns / 2;

 public:
  static constexpr uint32_t kUse = Tile::kIsFloat ? kFloat32Use : kPlainUse;

  template <class Job>
  GPUOPS_DEVICE TileStore(const Job&, char* buffers, int consumer_warp)
      : buffers_(buffers + consumer_warp * Tile::kBuffersPerWarp * kWarpBufferBytes),
        first_row_(consumer_warp * kWarpRows) {}

  // Called before the main loop, which hides the latency. A lane loads two columns of each box.
  GPUOPS_DEVICE void prepare(const OutputTile& to) {
    if (!to.bias.data || to.bias.row_stride != 0) return;
#pragma unroll
    for (int i = 0; i < 2 * kBoxes; ++i) {
      const int column = to.column + i / 2 * kBoxColumns + 2 * lane() + i % 2;
      bias_[i] = *to.bias.at<T>(0, smaller(column, to.end_column - 1));
    }
  }

  GPUOPS_DEVICE void finish(TileAccumulator (&blocks)[1], const OutputTile& to) {
    TileAccumulator& acc = blocks[0];
    if (!has_rows(to)) return;
    if constexpr (Tile::kIsFloat) unscale(acc, to);
    add_bias(acc, to);
    const Results<float> results(acc.at);
    if constexpr (!Tile::kIsFloat) {
      if (!to.holds_accumulators)
        return to.map ? store_boxes(results, to) : store_rows(results, to);
    }
    store_floats(results, to);
  }

  // Shared memory must outlive the stores that read it.
  GPUOPS_DEVICE void drain() const {
    if (lane() == 0) tma_store_wait_read<0>();
  }

 protected:
  GPUOPS_DEVICE bool has_rows(const OutputTile& to) const {
    return to.row + first_row_ < to.end_row;
  }

  GPUOPS_DEVICE int row_of(const OutputTile& to, int i) const {
    return to.row + first_row_ + lane() / 4 + i / 2 % 2 * 8;
  }

  static GPUOPS_DEVICE int column_of(const OutputTile& to, int i) {
    return to.column + i / 4 * 8 + lane() % 4 * 2 + i % 2;
  }

  GPUOPS_DEVICE void add_bias(TileAccumulator& acc, const OutputTile& to) const {
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      if (!to.bias.data || to.column + box * kBoxColumns >= to.end_column) break;
      to.bias.row_stride == 0 ? add_row_bias(acc, box, to) : add_any_bias(acc, box, to);
    }
  }

  // Parts turn an infinity into NaN, and their scale makes the largest sums overflow. Such a sum
  // becomes NaN, which tells the repairing kernel to redo it, and no other.
  GPUOPS_DEVICE void unscale(TileAccumulator& acc, const OutputTile& to) const {
    bool is_extreme[2] = {};
#pragma unroll
    for (int i = 0; i < TileAccumulator::kCount; ++i) {
      const bool fits = fabsf(acc.at[i]) < 0x1p126f;
      is_extreme[i / 2 % 2] |= !fits;
      acc.at[i] = fits ? acc.at[i] * (1 / (kBf16x3Scale * kBf16x3Scale)) : NAN;
    }
    // Rows past the end hold whatever shared memory did.
    if ((is_extreme[0] && row_of(to, 0) < to.end_row) ||
        (is_extreme[1] && row_of(to, 2) < to.end_row)) {
      *to.needs_repair = 1;
    }
  }

  // Each value that a lane takes from another serves both of its rows.
  GPUOPS_DEVICE void add_row_bias(TileAccumulator& acc, int box, const OutputTile&) const {
    float taken[2];
    apply_epilogue<kPerBox>(acc.at + box * kPerBox, true, [&](int i) {
      if (i % 4 < 2)
        taken[i % 2] = __shfl_sync(~0u, widen(bias_[box * 2 + i % 2]), i / 4 * 4 + lane() % 4);
      return taken[i % 2];
    });
  }

  GPUOPS_DEVICE void add_any_bias(TileAccumulator& acc, int box, const OutputTile& to) const {
    const T* rows[2] = {to.bias.at<T>(smaller(row_of(to, 0), to.end_row - 1), 0),
                        to.bias.at<T>(smaller(row_of(to, 2), to.end_row - 1), 0)};
    apply_epilogue<kPerBox>(acc.at + box * kPerBox, true, [&](int i) {
      const int column = smaller(column_of(to, box * kPerBox + i), to.end_column - 1);
      return rows[i / 2 % 2][column * to.bias.column_stride];
    });
  }

  // Four neighbouring lanes write one sector.
  GPUOPS_DEVICE void store_floats(Results<float> results, const OutputTile& to) const {
    const int64_t step = to.c.column_stride;
    const int columns = to.end_column - column_of(to, 0);
#pragma unroll
    for (int half = 0; half < 4; half += 2) {
      if (row_of(to, half) >= to.end_row) continue;
      float* first = to.c.at<float>(row_of(to, half), column_of(to, 0));
      if (step == 1 && address_of(first) % sizeof(float2) == 0 &&
          (!Tile::kIsFloat || to.holds_accumulators || columns % 2 == 0)) {
#pragma unroll
        for (int c = 0; c < Tile::kColumns; c += 8) {
          if (c >= columns) break;
          *reinterpret_cast<float2*>(first + c) = {results.at<float>(c / 2 + half),
                                                   results.at<float>(c / 2 + half + 1)};
        }
      } else if constexpr (Tile::kIsFloat) {
#pragma unroll
        for (int c = 0; c < Tile::kColumns; c += 8) {
          if (c < columns) first[c * step] = results.at<float>(c / 2 + half);
          if (c + 1 < columns) first[(c + 1) * step] = results.at<float>(c / 2 + half + 1);
        }
      }
    }
  }

  // TMA writes whole boxes, and the lanes write one that an edge cuts off.
  GPUOPS_DEVICE void store_boxes(Results<float> results, const OutputTile& to) {
    const int row = to.row + first_row_;
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      const int column = to.column + box * kBoxColumns;
      if (column >= to.end_column) break;
      const StagedBox<T> staged{buffers_ + next_buffer_ * kWarpBufferBytes};
      next_buffer_ ^= Tile::kBuffersPerWarp - 1;
      if (lane() == 0) tma_store_wait_read<Tile::kBuffersPerWarp - 1>();
      __syncwarp();
      staged.stage(results, box * kPerBox);
      fence_proxy_async();
      __syncwarp();
      if (row + kWarpRows > to.end_row || column + kBoxColumns > to.end_column) {
        staged.write(to.c.at<T>(0, 0), to.c.row_stride, row, column, to);
      } else if (lane() == 0) {
        tma_store(*to.map, {column, row, 0, to.batch_inner, to.batch_outer},
                  shared_address(staged.buffer));
      }
      if (lane() == 0) tma_store_commit();  // even of nothing, since the wait counts groups
    }
  }

  // For misaligned or strided rows. Eight whole rows of the tile at a time go through both buffers.
  GPUOPS_DEVICE void store_rows(Results<float> results, const OutputTile& to) const {
    if (Tile::kBuffersPerWarp < 2) return;  // the planner gives such a tile no such rows
    if (lane() == 0) tma_store_wait_read<0>();
    const int columns = smaller(to.end_column - to.column, Tile::kColumns);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      __syncwarp();
#pragma unroll
      for (int chunk = 0; chunk < Tile::kColumns / 8; chunk += 4) {
        const int first = 4 * chunk + 2 * half;
        stmatrix(shared_address(buffers_) + StagedRows::place(lane() % 8, chunk + lane() / 8),
                 {results.pair<T>(first), results.pair<T>(first + 4), results.pair<T>(first + 8),
                  results.pair<T>(first + 12)});
      }
      __syncwarp();
      const int row = to.row + first_row_ + 8 * half;
      StagedRows{buffers_, smaller(to.end_row - row, 8), columns}.write(
          to.c.at<uint16_t>(row, to.column), to.c);
    }
    __syncwarp();
  }

  char* const buffers_;
  const int first_row_;
  int next_buffer_ = 0;
  T bias_[2 * kBoxes];
};

}  // namespace gpuops::kernels::sm90
