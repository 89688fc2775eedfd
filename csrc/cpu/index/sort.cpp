// A counting sort. Each thread counts a span of the positions, and then moves it.
//
// With many keys, each of those moves would miss the caches. So positions are first partitioned by
// their keys' high bits, and then each bucket is sorted by the low bits, within the cache.
#include "plan/index/sort.h"

#include <utility>

#include "cpu/cpu.h"
#include "ops/diagnostics.h"

namespace gpuops::cpu {
namespace {

// Positions that repay waking a thread, beyond one for each of its counters.
constexpr int64_t kPositionsPerThread = 16 << 10;
// Up to either of these, the lines that one pass writes to stay in L2.
constexpr int64_t kMaxDirectKeys = 16 << 10, kMaxDirectBytes = 2 << 20;
// The lines that so many buckets are writing to about fill L1.
constexpr int kBucketBits = 9;

// `Index` is unsigned, because `order` holds a position's low key bits beside it between the
// passes.
template <class Index>
class Sorter {
 public:
  explicit Sorter(const SortJob& job)
      : job_(job),
        order_(reinterpret_cast<Index*>(job.order)),
        offsets_(reinterpret_cast<Index*>(job.offsets)),
        keys_(job.indices.bound + 1) {}

  void run() const {
    const bool is_direct =
        keys_ <= kMaxDirectKeys || (job_.count + keys_) * sizeof(Index) <= kMaxDirectBytes;
    const int spare_bits = 8 * sizeof(Index) - ceil_log2(larger(job_.count, 2));
    const int low_bits = is_direct ? 0 : smaller(ceil_log2(keys_) - kBucketBits, spare_bits);
    if (low_bits == 0) {
      return partition(0, offsets_, keys_ - 1, [this](Index place, int64_t position, int64_t key) {
        put(place, position, key);
      });
    }
    note_kernel("sort_buckets");
    const int64_t buckets = ((keys_ - 1) >> low_bits) + 1;
    std::vector<Index> starts(buckets + 1);
    partition(low_bits, &starts[1], buckets,
              [=, order = order_](Index place, Index position, Index key) {
                order[place] = position << low_bits | (key & ((Index{1} << low_bits) - 1));
              });
    // Threads share out positions and keys, since one bucket may hold most of the former.
    parallel_for(job_.count + keys_, kPositionsPerThread, [&](int64_t begin, int64_t end) {
      std::vector<Index> packed, next;
      for (int64_t bucket = 0; bucket < buckets; ++bucket) {
        const int64_t first_key = bucket << low_bits, step = starts[bucket] + first_key;
        if (step < begin || step >= end) continue;
        packed.assign(order_ + starts[bucket], order_ + starts[bucket + 1]);
        next.assign(smaller(int64_t{1} << low_bits, keys_ - first_key), 0);
        sort_bucket(packed, next, low_bits, first_key, starts[bucket]);
      }
    });
  }

 private:
  void put(Index place, int64_t position, int64_t key) const {
    if (job_.tokens) {
      job_.tokens[place] = static_cast<int32_t>(position / job_.per_token);
      job_.inverse_order[position] = key < keys_ - 1 ? static_cast<int32_t>(place) : -1;
    }
    order_[place] = job_.labels ? job_.labels[position] : static_cast<Index>(position);
  }

  // A stable counting sort by key >> shift. It writes the first `wanted` digits' ends, and calls
  // move(place, position, key).
  template <class Move>
  void partition(int shift, Index* ends, int64_t wanted, Move move) const {
    const Indices indices = job_.indices;
    const int64_t digits = (indices.bound >> shift) + 1, stride = job_.stride, count = job_.count;
    const int64_t spans =
        std::clamp<int64_t>(count / (kPositionsPerThread + digits), 1, thread_count());
    const int64_t length = ceil_div(count, spans);
    std::vector<Index> next(spans * digits);
    // Calls visit(its digit's counter, position, key).
    const auto for_each_position = [&](auto visit) {
      parallel_for(spans, 1, [=, &next](int64_t first_span, int64_t end_span) {
        for (int64_t span = first_span; span < end_span; ++span) {
          Index* const counters = &next[span * digits];
          for (int64_t p = span * length, end = smaller(p + length, count); p < end; ++p) {
            const int64_t row = checked_row(indices, p * stride),
                          key = row < 0 ? indices.bound : row;
            visit(counters[key >> shift], p, key);
          }
        }
      });
    };

    for_each_position([](Index& counter, int64_t, int64_t) { ++counter; });
    Index total = 0;
    for (int64_t digit = 0; digit < digits; ++digit) {
      for (int64_t span = 0; span < spans; ++span)
        total += std::exchange(next[span * digits + digit], total);
      if (digit < wanted) ends[digit] = total;
    }
    for_each_position(
        [move](Index& place, int64_t position, int64_t key) { move(place++, position, key); });
  }

  // `next` holds a zero for each of the bucket's keys.
  void sort_bucket(const std::vector<Index>& packed, std::vector<Index>& next, int low_bits,
                   int64_t first_key, Index total) const {
    const Index mask = (Index{1} << low_bits) - 1;
    for (const Index each : packed) ++next[each & mask];
    for (Index& counter : next) total += std::exchange(counter, total);
    for (const Index each : packed)
      put(next[each & mask]++, each >> low_bits, first_key + (each & mask));
    std::copy_n(next.begin(), smaller(int64_t(next.size()), keys_ - 1 - first_key),
                offsets_ + first_key);
  }

  const SortJob& job_;
  Index *const order_, *const offsets_;
  const int64_t keys_;
};

}  // namespace

void run(const SortJob& job) {
  note_kernel("sort_counting");
  job.writes_int64 ? Sorter<uint64_t>(job).run() : Sorter<uint32_t>(job).run();
}

}  // namespace gpuops::cpu
