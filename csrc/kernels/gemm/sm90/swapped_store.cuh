// The store of a product whose operands are swapped. A tile's rows are then columns of c, and its
// columns are tokens: rows of c. Shared memory transposes it, some tokens at a time.
//
// Usually it is rounded first, and TMA writes it. Sums go unrounded to bring a gate beside its
// value, to keep a pre-activation, or to let a cluster add up its splits of K in order.
#pragma once

#include "kernels/gemm/sm90/main_loop.cuh"
#include "kernels/gemm/sm90/tile_store.cuh"

namespace gpuops::kernels::sm90 {

struct SwappedStaging {
  int32_t tokens;  // that the buffer holds
  bool is_over_stages;
};

template <class Tile>
class SwappedStore {
  using T = typename Tile::Result;
  static constexpr int kThreads = Tile::kConsumerWarps * kWarp;
  // Each warpgroup also has a named barrier of its own, from 1 on.
  static constexpr int kConsumersBarrier = 4;
  // A thread finishes four neighbouring columns of c, for as many tokens as its registers hold.
  static constexpr int kBatch = Tile::kRows == 128 ? 4 : 2;

 public:
  static constexpr uint32_t kUse = kSwappedUse;
  static constexpr int kTokenBytes = Tile::kRows * sizeof(float);

  // A block's only tile is staged over its stages. Otherwise the buffer gets what four stages
  // leave.
  static std::pair<SharedLayout, SwappedStaging> lay_out(int columns, bool is_for_tma,
                                                         int64_t tiles, int64_t fills,
                                                         int blocks_at_once) {
    constexpr int kMinStages = 4, kMinTokens = 32;
    const int token_bytes = is_for_tma ? Tile::kRows * sizeof(T) : kTokenBytes;
    const int room = SharedLayout::room(blocks_at_once);
    const int stage_bytes = (Tile::kRows + columns) * 128;
    const int stages =
        tiles == 1 ? 0 : smaller((room - kMinTokens * token_bytes) / stage_bytes, kMinStages);
    const int parts = ceil_div(columns, (room - stages * stage_bytes) / token_bytes / 8 * 8);
    const int tokens = round_up(ceil_div(columns, parts), 8), bytes = tokens * token_bytes;
    auto layout =
        SharedLayout::of<Tile>(Tile::kRows, columns, tiles == 1 ? 0 : bytes, fills, blocks_at_once);
    if (tiles == 1) layout.buffers_at = SharedLayout::kStagesAt;
    layout.bytes = larger(layout.bytes, layout.buffers_at + bytes);
    return {layout, {tokens, tiles == 1}};
  }

  template <class Job>
  GPUOPS_DEVICE SwappedStore(const Job& job, char* buffers, int)
      : fusion_(job.fusion),
        buffer_(buffers),
        span_(job.staging.tokens),
        is_over_stages_(job.staging.is_over_stages),
        sharer_bits_(job.sharer_bits()),
        splits_(job.splits.divisor),
        width_(job.sides[kA].length) {}

  GPUOPS_DEVICE void prepare(const OutputTile& to) {
    if (!to.bias.data) return;
    if (is_rounded_first(to)) {
#pragma unroll
      for (int i = 0; i < 2 * Tile::kRowBlocks; ++i)
        bias_[i].at[0] = *to.bias.at<T>(
            smaller(to.row + accumulator_row() + i / 2 * 64 + i % 2 * 8, width_ - 1), 0);
      return;
    }
    const int column = smaller(to.row + own_row(), width_ - 4);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i < 2 || is_gated())
        bias_[i] = *reinterpret_cast<const Pack<T, 2>*>(
            to.bias.at<T>(column + i / 2 * width_ + i % 2 * 2, 0));
    }
  }

  GPUOPS_DEVICE void finish(Accumulators<Tile>& acc, const OutputTile& to) const {
    const int tokens = to.end_column - to.column;
    if (is_over_stages_) bar_sync(kConsumersBarrier, kThreads);
    if (is_rounded_first(to)) return store_rounded(acc, to, tokens);
#pragma unroll 1
    for (int first = 0; first < tokens; first += span_) {
      const int count = smaller(span_, tokens - first);
      stage(acc[0], first, count);
      splits_ > 1 ? cluster_sync() : bar_sync(kConsumersBarrier, kThreads);
      write(to, to.column + first, count);
      __syncwarp();
      splits_ > 1 ? cluster_sync_relaxed() : bar_sync(kConsumersBarrier, kThreads);
    }
  }

  GPUOPS_DEVICE void drain() const {
    if (thread() % kWarpGroup == 0) tma_store_wait_read<0>();
  }

 private:
  static GPUOPS_DEVICE int thread() { return threadIdx.x - kWarpGroup; }
  GPUOPS_DEVICE bool is_gated() const { return fusion_.activation.is_gated; }

  static GPUOPS_DEVICE bool is_rounded_first(const OutputTile& to) {
    return !Tile::kStagesSums || to.map;
  }

  // The first of a thread's rows.
  static GPUOPS_DEVICE int accumulator_row() {
    return thread() / kWarpGroup * 64 * Tile::kRowBlocks + thread() / kWarp % 4 * kWarpRows +
           lane() / 4;
  }

  // Each warpgroup writes its own columns of c. The last part of a tile may overlap the one before.
  GPUOPS_DEVICE void store_rounded(Accumulators<Tile>& acc, const OutputTile& to,
                                   int tokens) const {
    const int warpgroup = thread() / kWarpGroup, first_block = warpgroup * Tile::kRowBlocks;
    const bool is_writer = thread() % kWarpGroup == 0;
    const auto buffer_of = [&](int block) {
      return shared_address(buffer_) + (first_block + block) * span_ * 128;
    };
    const uint32_t own = swizzled(lane() % 8, thread() / kWarp % 4 * 2 + lane() / 8 % 2);
#pragma unroll
    for (int block = 0; block < Tile::kRowBlocks; ++block)
      apply_epilogue(acc[block].at, to.bias.data,
                     [&](int i) { return bias_[2 * block + i / 2 % 2].at[0]; });
    if (Tile::kStagesSums && !fusion_.activation.is_none()) {
#pragma unroll
      for (int first = 0; first < Tile::kColumns; first += 32) {
        if (first >= tokens) break;
        const Results<float> results(acc[0].at + first / 2);
        results.activate<16>({fusion_.activation.function}, results);
      }
    }
#pragma unroll 1
    for (int done = 0; done < tokens; done += span_) {
      const int first = larger(smaller(done, round_up(tokens, 8) - span_), 0);
      // A bit for each eight tokens of this part.
      const uint32_t groups = ~0u >> (32 - span_ / 8) << first / 8;
      if (is_writer) tma_store_wait_read<0>();
      bar_sync(1 + warpgroup, kWarpGroup);
#pragma unroll
      for (int group = 0; group < Tile::kColumns / 8; ++group) {
        if (group % 8 == 0 && groups >> group == 0) break;
#pragma unroll
        for (int block = 0; block < Tile::kRowBlocks; ++block) {
          const Results<float> results(acc[block].at + 4 * group);
          if (groups >> group & 1)
            stmatrix_transposed(buffer_of(block) + own - first * 128 + group * 8 * 128,
                                results.pair<T>(0), results.pair<T>(2));
        }
      }
      fence_proxy_async();
      bar_sync(1 + warpgroup, kWarpGroup);
      if (is_writer) {
#pragma unroll
        for (int block = 0; block < Tile::kRowBlocks; ++block) {
          tma_store(*to.map,
                    {to.row + 64 * (first_block + block), to.column + first, 0, to.batch_inner,
                     to.batch_outer},
                    buffer_of(block));
        }
        tma_store_commit();
      }
      __syncwarp();
    }
  }

  // A gated tile has its gates in the first half of its rows, and their values in the second.
  GPUOPS_DEVICE int own_row() const {
    return 4 * (is_gated() ? thread() % (Tile::kRows / 8) : thread() % (Tile::kRows / 4));
  }

  // The swizzle puts the four tokens that a warp stages at once in different banks.
  static GPUOPS_DEVICE uint32_t place(uint32_t token, uint32_t row) {
    return token * kTokenBytes + (row ^ token / 2 % 4 * 8) * sizeof(float);
  }

  GPUOPS_DEVICE void stage(const Accumulator<Tile::kColumns>& acc, int first, int count) const {
    const int row = accumulator_row(), token = lane() % 4 * 2;
    char* const rows[] = {buffer_ + place(token, row) - first * kTokenBytes,
                          buffer_ + place(token, row + 8) - first * kTokenBytes};
#pragma unroll
    for (int group = 0; group < Tile::kColumns; group += 8) {
      if (group >= first + count) break;
      if (group < first) continue;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        *reinterpret_cast<float*>(rows[i / 2] + (group + i % 2) * kTokenBytes) =
            acc.at[group / 2 + i];
    }
  }

  // The sums at the first `count` of those places, over all splits.
  GPUOPS_DEVICE void load(float (&sums)[4 * kBatch], const uint32_t (&places)[kBatch],
                          int count) const {
    float4 totals[kBatch] = {};
    if (splits_ == 1) {
#pragma unroll
      for (int b = 0; b < kBatch; ++b)
        totals[b] = *reinterpret_cast<const float4*>(buffer_ + places[b]);
    } else {
      const uint32_t first_rank = cluster_rank() & ((1 << sharer_bits_) - 1);
#pragma unroll 1
      for (int split = 0; split < splits_; split += 2) {
        float4 parts[2][kBatch] = {};
#pragma unroll
        for (int i = 0; i < 2 * kBatch; ++i) {
          if (split + i / kBatch < splits_ && i % kBatch < count)
            parts[i / kBatch][i % kBatch] =
                load_from_cluster(mapa(shared_address(buffer_) + places[i % kBatch],
                                       first_rank + ((split + i / kBatch) << sharer_bits_)));
        }
#pragma unroll
        for (int i = 0; i < 2 * kBatch; ++i) {
          float4 &total = totals[i % kBatch], part = parts[i / kBatch][i % kBatch];
          total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
        }
      }
    }
    memcpy(sums, totals, sizeof(sums));
  }

  // The splits take turns at the tokens.
  GPUOPS_DEVICE void write(const OutputTile& to, int first, int count) const {
    const int row = own_row(), column = to.row + row;
    const int at_once = (is_gated() ? 16 : 8) * splits_;
    const int own = is_gated() ? thread() / (Tile::kRows / 8) : thread() / (Tile::kRows / 4);
    if (column >= width_) return;
#pragma unroll 1
    for (int token = own * splits_ + to.split; token < count; token += kBatch * at_once) {
      const auto store = [&](Results<float> results, T* tensor, int64_t pitch) {
#pragma unroll
        for (int b = 0; b < kBatch; ++b) {
          if (token + b * at_once < count)
            *reinterpret_cast<uint2*>(tensor + (first + token + b * at_once) * pitch + column) = {
                results.pair<T>(4 * b), results.pair<T>(4 * b + 2)};
        }
      };
      const auto finish_half = [&](float (&sums)[4 * kBatch], int half) {
        uint32_t places[kBatch];
#pragma unroll
        for (int b = 0; b < kBatch; ++b)
          places[b] = place(smaller(token + b * at_once, count - 1), row + half * Tile::kRows / 2);
        int wanted = 0;
#pragma unroll
        for (int b = 0; b < kBatch; ++b) wanted += token + b * at_once < count;
        load(sums, places, wanted);
        const auto results = apply_epilogue(
            sums, to.bias.data, [&](int i) { return bias_[2 * half + i / 2 % 2].at[i % 2]; });
        if (fusion_.preactivation)
          store(results, reinterpret_cast<T*>(fusion_.preactivation) + half * width_,
                int64_t{width_} * fusion_.activation.halves());
        return results;
      };
      float gates[4 * kBatch], values[4 * kBatch];
      const Results<float> results = finish_half(gates, 0);
      if (is_gated()) finish_half(values, 1);
      if (!fusion_.activation.is_none())
        results.activate<4 * kBatch>(fusion_.activation, Results<float>(values));
      store(results, to.c.at<T>(0, 0), to.c.column_stride);
    }
  }

  const Fusion& fusion_;
  char* const buffer_;
  const int span_;
  const bool is_over_stages_;
  const int sharer_bits_, splits_, width_;
  Pack<T, 2> bias_[4];
};

}  // namespace gpuops::kernels::sm90
