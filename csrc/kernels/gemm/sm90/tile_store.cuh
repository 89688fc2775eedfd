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
  bool ends_with_map;           // so TMA stops at end_row by itself
  int32_t batch_inner, batch_outer;
  // c is float32, with rows padded to pairs: partial sums, or an unrounded result.
  bool holds_accumulators;
  uint32_t* needs_repair;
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

template <class Tile>
class TileStore {
  using T = typename Tile::Result;
  using TileAccumulator = Accumulator<Tile::kColumns>;
  static constexpr int kBoxes = ceil_div(Tile::kColumns, kBoxColumns);

 public:
  template <class Job>
  GPUOPS_DEVICE TileStore(const Job&, char* shared, int consumer_warp)
      : buffers_(shared + consumer_warp * kBuffersPerWarp * kWarpBufferBytes),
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
    if (to.row + first_row_ >= to.end_row) return;
    if constexpr (Tile::kIsFloat) unscale(acc, to);
    const Results<float> results =
        to.bias.row_stride == 0 ? with_row_bias(acc, to) : with_any_bias(acc, to);
    if constexpr (!Tile::kIsFloat) {
      if (!to.holds_accumulators) return store_halves(results, to);
    }
    store_floats(results, to);
  }

  // Shared memory must outlive the stores that read it.
  GPUOPS_DEVICE void drain() const {
    if (lane() == 0) tma_store_wait_read<0>();
  }

 private:
  GPUOPS_DEVICE int row_of(const OutputTile& to, int i) const {
    return to.row + first_row_ + lane() / 4 + i / 2 % 2 * 8;
  }

  static GPUOPS_DEVICE int column_of(const OutputTile& to, int i) {
    return to.column + i / 4 * 8 + lane() % 4 * 2 + i % 2;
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
  GPUOPS_DEVICE Results<float> with_row_bias(TileAccumulator& acc, const OutputTile& to) const {
    float taken[2];
    return apply_epilogue(acc.at, to.bias.data, [&](int i) {
      if (i % 4 < 2) {
        taken[i % 2] =
            __shfl_sync(~0u, widen(bias_[i / 32 * 2 + i % 2]), i % 32 / 4 * 4 + lane() % 4);
      }
      return taken[i % 2];
    });
  }

  GPUOPS_DEVICE Results<float> with_any_bias(TileAccumulator& acc, const OutputTile& to) const {
    const T* rows[2] = {to.bias.at<T>(smaller(row_of(to, 0), to.end_row - 1), 0),
                        to.bias.at<T>(smaller(row_of(to, 2), to.end_row - 1), 0)};
    return apply_epilogue(acc.at, to.bias.data, [&](int i) {
      return rows[i / 2 % 2][smaller(column_of(to, i), to.end_column - 1) * to.bias.column_stride];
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

  GPUOPS_DEVICE void store_halves(Results<float> results, const OutputTile& to) {
    if (!to.map || (!to.ends_with_map && to.row + first_row_ + kWarpRows > to.end_row)) {
      store_rows(results, to);
    } else if constexpr (Tile::kColumns < kBoxColumns) {
      store_pairs(results, to);
    } else {
      store_boxes(results, to);
    }
  }

  // For aligned rows of a tile that is narrower than a box.
  GPUOPS_DEVICE void store_pairs(Results<float> results, const OutputTile& to) const {
#pragma unroll
    for (int i = 0; i < TileAccumulator::kCount; i += 2) {
      if (row_of(to, i) >= to.end_row || column_of(to, i) >= to.end_column) continue;
      *reinterpret_cast<uint32_t*>(to.c.at<T>(row_of(to, i), column_of(to, i))) =
          results.pair<T>(i);
    }
  }

  GPUOPS_DEVICE void store_boxes(Results<float> results, const OutputTile& to) {
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      const int column = to.column + box * kBoxColumns;
      if (column >= to.end_column) break;
      char* const buffer = buffers_ + next_buffer_ * kWarpBufferBytes;
      next_buffer_ ^= 1;
      if (lane() == 0) tma_store_wait_read<kBuffersPerWarp - 1>();
      __syncwarp();
#pragma unroll
      for (int group = 0; group < smaller(Tile::kColumns, kBoxColumns) / 16; ++group) {
        const int first = box * 32 + group * 8;
        stmatrix(shared_address(buffer) + swizzled(lane() % 16, 2 * group + lane() / 16),
                 {results.pair<T>(first), results.pair<T>(first + 2), results.pair<T>(first + 4),
                  results.pair<T>(first + 6)});
      }
      fence_proxy_async();
      __syncwarp();
      if (lane() == 0) {
        tma_store(*to.map, {column, to.row + first_row_, 0, to.batch_inner, to.batch_outer},
                  shared_address(buffer));
        tma_store_commit();
      }
    }
  }

  // For rows that TMA cannot write: misaligned, strided, or cut off by the end. Eight
  // whole rows of the tile at a time go through both buffers.
  GPUOPS_DEVICE void store_rows(Results<float> results, const OutputTile& to) const {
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
