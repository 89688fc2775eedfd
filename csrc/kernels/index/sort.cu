// The radix sort. plan/index/sort.h has the design.
#include "base/word.h"
#include "kernels/common/block.cuh"
#include "kernels/common/group.cuh"
#include "kernels/common/indices.cuh"
#include "kernels/common/pdl.h"
#include "kernels/launch.h"

namespace gpuops::kernels {
namespace {

constexpr int kMaxDigits = 1 << kMaxDigitBits, kGroups = kSortThreads / kGroup;
static_assert(kMaxDigits == kSortThreads, "a thread keeps the counts of one digit");

struct alignas(8) Pair {
  uint32_t key, position;
};

struct Pass {
  SortJob job;
  SortPlan plan;
  FastDivider per_token;
  int number;
  uint32_t* counts;  // see count_at()
  const Pair* from;  // null in the first pass
  Pair* to;          // null in an only pass

  GPUOPS_DEVICE bool is_last() const { return number + 1 == plan.passes; }
  GPUOPS_DEVICE uint32_t begin() const { return blockIdx.x * plan.span; }
  GPUOPS_DEVICE uint32_t end() const { return smaller(int64_t{begin()} + plan.span, job.count); }

  // Whoever sums over the blocks reads neighbours. After a scan, one more block has the totals.
  GPUOPS_DEVICE uint32_t& count_at(uint32_t block, uint32_t digit) const {
    return counts[plan.scans ? digit * (plan.blocks + 1) + block : block * plan.digits + digit];
  }

  GPUOPS_DEVICE uint32_t digit_of(uint32_t key) const {
    return key >> number * plan.digit_bits & ((1u << plan.digit_bits) - 1);
  }

  // Each group of threads takes one stretch of the tile, a row of kGroup at a time.
  static GPUOPS_DEVICE uint32_t place_in_tile(int i) {
    return (threadIdx.x / kGroup * kSortedPerThread + i) * kGroup + threadIdx.x % kGroup;
  }

  GPUOPS_DEVICE void load(Pair (&pairs)[kSortedPerThread], uint32_t tile) const {
    const uint32_t last = end();
    const auto has = [tile, last](int i) { return tile + place_in_tile(i) < last; };
    if (from) {
#pragma unroll
      for (int i = 0; i < kSortedPerThread; ++i)
        pairs[i] = has(i) ? from[tile + place_in_tile(i)] : Pair{};
      return;
    }
    const int64_t stride = job.stride;
    int64_t index[kSortedPerThread];
    load_indices(index, job.indices, has,
                 [tile, stride](int i) { return (tile + place_in_tile(i)) * stride; });
#pragma unroll
    for (int i = 0; i < kSortedPerThread; ++i) {
      const uint32_t position = tile + place_in_tile(i);
      pairs[i].position = job.labels && has(i) ? job.labels[position] : position;
    }
    RowFinder finder(job.indices);
#pragma unroll
    for (int i = 0; i < kSortedPerThread; ++i) {
      const int64_t row = has(i) ? finder.row_of(index[i]) : -1;
      pairs[i].key = static_cast<uint32_t>(row < 0 ? job.indices.bound : row);
    }
    finder.finish();
  }

  GPUOPS_DEVICE void write(char* tensor, int64_t at, uint32_t value) const {
    if (job.writes_int64) {
      reinterpret_cast<int64_t*>(tensor)[at] = value;
    } else {
      reinterpret_cast<uint32_t*>(tensor)[at] = value;
    }
  }

  GPUOPS_DEVICE void store(Pair pair, uint32_t place) const {
    if (!is_last()) {
      to[place] = pair;
      return;
    }
    write(job.order, place, pair.position);
    uint32_t* const keys = job.sorted_keys ? reinterpret_cast<uint32_t*>(job.sorted_keys)
                                           : reinterpret_cast<uint32_t*>(to);
    if (keys) keys[place] = pair.key;
    if (!job.tokens) return;
    job.tokens[place] = per_token.divide(pair.position);
    job.inverse_order[pair.position] =
        pair.key < job.indices.bound ? static_cast<int32_t>(place) : -1;
  }
};

__global__ void __launch_bounds__(kSortThreads) count_kernel(const __grid_constant__ Pass pass) {
  __shared__ uint32_t counts[kMaxDigits];
  counts[threadIdx.x] = 0;
  __syncthreads();
  pdl_wait();
  for (uint32_t tile = pass.begin(); tile < pass.end(); tile += kSortTile) {
    Pair pairs[kSortedPerThread];
    pass.load(pairs, tile);
#pragma unroll
    for (int i = 0; i < kSortedPerThread; ++i) {
      if (tile + Pass::place_in_tile(i) < pass.end())
        atomicAdd(&counts[pass.digit_of(pairs[i].key)], 1u);
    }
  }
  __syncthreads();
  if (threadIdx.x < pass.plan.digits) pass.count_at(blockIdx.x, threadIdx.x) = counts[threadIdx.x];
}

// A block turns one digit's counts into those of the earlier blocks, and their total.
__global__ void __launch_bounds__(kSortThreads) scan_kernel(const __grid_constant__ Pass pass) {
  const uint32_t stretch = ceil_div(pass.plan.blocks, kSortThreads);
  const uint32_t first = smaller(threadIdx.x * stretch, pass.plan.blocks);
  const uint32_t end = smaller(first + stretch, pass.plan.blocks);
  uint32_t* const counts = &pass.count_at(0, blockIdx.x);
  pdl_wait();
  uint32_t own = 0;
  for (uint32_t b = first; b < end; ++b) own += counts[b];
  uint32_t before = exclusive_prefix_sum<kSortThreads>(own);
  for (uint32_t b = first; b < end; ++b) {
    const uint32_t count = counts[b];
    counts[b] = before;
    before += count;
  }
  if (threadIdx.x == kSortThreads - 1) counts[pass.plan.blocks] = before;
}

struct DigitCount {
  uint32_t before, total;  // in the blocks before this one, and in all
};

GPUOPS_DEVICE DigitCount count_of(const Pass& pass, uint32_t digit) {
  const uint32_t digits = pass.plan.digits, blocks = pass.plan.blocks;
  const uint32_t* const counts = pass.counts + digit;
  if (digit >= digits) return {};
  if (pass.plan.scans) return {pass.count_at(blockIdx.x, digit), pass.count_at(blocks, digit)};
  constexpr int kBatch = 32;
  DigitCount found{};
  for (uint32_t first = 0; first < blocks; first += kBatch) {
    uint32_t held[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      held[i] = first + i < blocks ? counts[(first + i) * digits] : 0;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      found.total += held[i];
      if (first + i < blockIdx.x) found.before += held[i];
    }
  }
  return found;
}

// Each pair's rank among those of its group of threads that have its digit. Adds to `counts`.
GPUOPS_DEVICE void rank_in_group(uint32_t (&ranks)[kSortedPerThread], const Pass& pass,
                                 const Pair (&pairs)[kSortedPerThread], uint32_t length,
                                 uint16_t* counts) {
  const uint32_t earlier_threads = (1u << threadIdx.x % kGroup) - 1;
  const int bits = pass.plan.digit_bits;
#pragma unroll
  for (int i = 0; i < kSortedPerThread; ++i) {
    const bool exists = Pass::place_in_tile(i) < length;
    const uint32_t digit = exists ? pass.digit_of(pairs[i].key) : 1u << bits;
    const uint32_t peers = match_in_group<kSortThreads>(digit, bits + 1);
    ranks[i] = exists ? counts[digit] + count_ones(peers & earlier_threads) : 0;
    sync_group();
    if (exists && (peers & earlier_threads) == 0) counts[digit] += count_ones(peers);
    sync_group();
  }
}

// Where this block's first position with the thread's digit goes. `in_tile` is for an only tile.
GPUOPS_DEVICE uint32_t first_place(const Pass& pass, uint32_t in_tile, uint32_t tile_start) {
  const uint32_t digit = threadIdx.x;
  const DigitCount count = pass.counts ? count_of(pass, digit) : DigitCount{0, in_tile};
  const uint32_t start = pass.counts ? exclusive_prefix_sum<kSortThreads>(count.total) : tile_start;
  if (!pass.to && !pass.job.sorted_keys && blockIdx.x == 0 && digit < pass.job.indices.bound)
    pass.write(pass.job.offsets, digit, start + count.total);
  return start + count.before;
}

// A tile is sorted in shared memory, so that neighbouring threads write neighbouring places.
__global__ void __launch_bounds__(kSortThreads, 2) move_kernel(const __grid_constant__ Pass pass) {
  __shared__ union {
    uint16_t counts[kGroups][kMaxDigits];
    uint32_t sorted[kSortTile];
  } shared;
  // For each digit: its start in the tile, and what turns a place there into one in the result.
  __shared__ uint16_t starts[kMaxDigits];
  __shared__ uint32_t shifts[kMaxDigits];
  uint16_t* const own = shared.counts[threadIdx.x / kGroup];
  // count_kernel has waited for the pairs, so the first tile is ranked while that one runs.
  if (!pass.counts) pdl_wait();
  uint32_t tile = pass.begin(), next_place = 0;
  do {
    const uint32_t length = smaller(pass.end() - tile, kSortTile);
    Pair pairs[kSortedPerThread];
    pass.load(pairs, tile);
    for (uint32_t d = threadIdx.x % kGroup; d < pass.plan.digits; d += kGroup) own[d] = 0;
    sync_group();
    uint32_t ranks[kSortedPerThread], in_tile = 0;
    rank_in_group(ranks, pass, pairs, length, own);
    __syncthreads();
    if (threadIdx.x < pass.plan.digits) {
#pragma unroll
      for (int g = 0; g < kGroups; ++g) {
        const uint32_t count = shared.counts[g][threadIdx.x];
        shared.counts[g][threadIdx.x] = in_tile;
        in_tile += count;
      }
    }
    const uint32_t start = exclusive_prefix_sum<kSortThreads>(in_tile);
    starts[threadIdx.x] = start;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kSortedPerThread; ++i) {
      const uint32_t digit = pass.digit_of(pairs[i].key);
      ranks[i] += own[digit] + starts[digit];
    }
    const auto exchange = [&](uint32_t Pair::* field) {
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kSortedPerThread; ++i) {
        if (Pass::place_in_tile(i) < length) shared.sorted[ranks[i]] = pairs[i].*field;
      }
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kSortedPerThread; ++i)
        pairs[i].*field = shared.sorted[i * kSortThreads + threadIdx.x];
    };
    exchange(&Pair::key), exchange(&Pair::position);
    if (tile == pass.begin()) {
      if (pass.counts) pdl_wait();
      next_place = first_place(pass, in_tile, start);
    }
    shifts[threadIdx.x] = next_place - start;
    next_place += in_tile;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kSortedPerThread; ++i) {
      const uint32_t place = i * kSortThreads + threadIdx.x;
      if (place < length) pass.store(pairs[i], place + shifts[pass.digit_of(pairs[i].key)]);
    }
  } while ((tile += kSortTile) < pass.end());
}

// After several passes, each group finds its end among the sorted keys. Two threads first find the
// stretch of keys that all the block's groups lie in. A short one is counted, and a long one
// searched.
constexpr int kOffsetThreads = 256, kMaxOffsetsPerThread = 8, kMaxCountedPerGroup = 4;

GPUOPS_DEVICE void count_offsets(const Pass& pass, const uint32_t* keys, uint32_t before,
                                 uint32_t between, uint32_t first, uint32_t end) {
  __shared__ uint32_t counts[kOffsetThreads * kMaxOffsetsPerThread];
  for (int i = 0; i < kMaxOffsetsPerThread; ++i) counts[i * kOffsetThreads + threadIdx.x] = 0;
  __syncthreads();
  for (uint32_t i = threadIdx.x; i < between; i += kOffsetThreads)
    atomicAdd(&counts[keys[before + i] - first], 1u);
  __syncthreads();
  uint32_t* const own = counts + threadIdx.x * kMaxOffsetsPerThread;
  uint32_t ends[kMaxOffsetsPerThread], total = 0;
  for (int i = 0; i < kMaxOffsetsPerThread; ++i) ends[i] = total += own[i];
  before += exclusive_prefix_sum<kOffsetThreads>(total);
  for (int i = 0; i < kMaxOffsetsPerThread; ++i) own[i] = before + ends[i];
  __syncthreads();
  for (uint32_t group = first + threadIdx.x; group < end; group += kOffsetThreads)
    pass.write(pass.job.offsets, group, counts[group - first]);
}

__global__ void __launch_bounds__(kOffsetThreads)
    offsets_kernel(const __grid_constant__ Pass pass, uint32_t per_block) {
  __shared__ uint32_t bounds[2];
  const uint32_t first = blockIdx.x * per_block,
                 end = smaller(first + per_block, pass.job.indices.bound);
  const uint32_t* const keys = reinterpret_cast<const uint32_t*>(pass.to);
  pdl_wait();
  if (threadIdx.x < 2) {
    bounds[threadIdx.x] = last_at_most_8ary(pass.job.count + 1, threadIdx.x ? end - 1 : first,
                                            [keys](uint32_t count) { return keys[count - 1]; });
  }
  __syncthreads();
  const uint32_t before = bounds[0], between = bounds[1] - before;
  if (between <= kMaxCountedPerGroup * per_block)
    return count_offsets(pass, keys, before, between, first, end);
  for (uint32_t group = first + threadIdx.x; group < end; group += kOffsetThreads) {
    const auto key_before = [=](uint32_t count) { return keys[before + count - 1]; };
    pass.write(pass.job.offsets, group, before + last_at_most(between + 1, group, key_before));
  }
}

}  // namespace

void sort_positions(const SortJob& job, const SortPlan& plan, char* workspace, Stream stream) {
  Pass pass{job, plan, FastDivider::of(job.per_token)};
  // One tile is counted as it is moved.
  if (job.count > kSortTile) pass.counts = reinterpret_cast<uint32_t*>(workspace);
  for (; pass.number < plan.passes; ++pass.number) {
    pass.from = pass.to;
    if (plan.passes > 1)
      pass.to = reinterpret_cast<Pair*>(workspace + plan.pairs_at[pass.number % 2]);
    if (pass.counts) launch_pdl(count_kernel, plan.blocks, kSortThreads, stream, pass);
    if (plan.scans) launch_pdl(scan_kernel, plan.digits, kSortThreads, stream, pass);
    launch_pdl(move_kernel, plan.blocks, kSortThreads, stream, pass);
  }
  if (plan.passes == 1 || job.sorted_keys) return;
  const auto per_block = static_cast<uint32_t>(
      kOffsetThreads * smaller(ceil_div(job.indices.bound, 1 << 18), kMaxOffsetsPerThread));
  launch_pdl(offsets_kernel, ceil_div(job.indices.bound, per_block), kOffsetThreads, stream, pass,
             per_block);
}

}  // namespace gpuops::kernels
