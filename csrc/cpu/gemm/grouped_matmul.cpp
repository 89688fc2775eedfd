// Each group is an ordinary product, whose operand is gathered while it is packed.
#include "cpu/cpu.h"
#include "cpu/gemm/product.h"
#include "ops/diagnostics.h"
#include "plan/gemm/grouped.h"

namespace gpuops::cpu {
namespace {

// A group with more than this share of one thread's work is spread over all threads.
constexpr int64_t kMaxLoneShare = 4;
// Packing a group's weights takes about as long as multiplying this many rows.
constexpr int64_t kRowsPerGroup = 16;

std::vector<int64_t> checked_starts(const Groups& groups) {
  std::vector<int64_t> starts(groups.count + 1);
  for (int64_t g = 0; g < groups.count; ++g) {
    starts[g + 1] = groups.end(g);
    if (!groups.allows(g, starts[g], starts[g + 1])) raise_bad_offset(groups, g);
  }
  return starts;
}

std::vector<int64_t> checked_picks(const GroupedGemm& job) {
  const RowPicker& picker = job.picker;
  std::vector<int64_t> picks(picker.has_index() ? job.groups.rows() : 0);
  const int64_t pitch = job.rows_of(job.picked).row_stride;
  parallel_for(picks.size(), kBytesPerThread / sizeof(int64_t), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t row = checked_row(picker.indices, i * picker.stride);
      picks[i] = row < 0 ? -1 : row * pitch;
    }
  });
  return picks;
}

// The product of rows [start, end), with the operands of `group`.
Product product_of(const GroupedGemm& job, const int64_t* picks, int64_t group, int64_t start,
                   int64_t end) {
  const GemmLaunch& all = job.gemm;
  Product product{{all.dtypes, all.m, all.n, all.k, all.matrix[kA], all.matrix[kB],
                   all.matrix[kBias], all.matrix[kC]}};
  product.is_invariant = all.is_invariant;
  if (picks && !job.groups_along_k) {
    product.a.row_stride = 0, product.a_picks.rows = picks + start;
  } else if (picks && job.picked == kA) {
    product.a.column_stride = 0, product.a_picks.columns = picks + start;
  } else if (picks) {
    product.b.row_stride = 0, product.b_picks.rows = picks + start;
  }
  (job.groups_along_k ? product.k : product.m) = end - start;
  const int64_t* step = all.batch_stride[0];
  static_cast<Gemm&>(product) =
      job.groups_along_k ? product.part({start * product.a.column_stride,
                                         start * product.b.row_stride, 0, group * step[kC]})
                         : product.part({start * product.a.row_stride, group * step[kB],
                                         group * step[kBias], start * product.c.row_stride});
  return product;
}

void clear_rows_from(const GemmLaunch& gemm, int64_t first) {
  const int64_t row_bytes = gemm.matrix[kC].row_stride * bytes_of(gemm.dtypes[kC]);
  parallel_for(gemm.m - first, kBytesPerThread / row_bytes, [&](int64_t begin, int64_t end) {
    std::memset(gemm.matrix[kC].data + (first + begin) * row_bytes, 0, (end - begin) * row_bytes);
  });
}

// Calls multiply_group(product, group) for each group that has work.
template <class Multiply>
void run_groups(const GroupedGemm& job, Multiply multiply_group) {
  const std::vector<int64_t> starts = checked_starts(job.groups), picks = checked_picks(job);
  if (job.gemm.m == 0 || job.gemm.n == 0) return;
  note_kernel(job.groups_along_k ? "grouped_outer" : "grouped_rows");
  if (!job.groups_along_k) clear_rows_from(job.gemm, starts.back());

  const auto run = [&](int64_t g) {
    multiply_group(
        product_of(job, picks.empty() ? nullptr : picks.data(), g, starts[g], starts[g + 1]), g);
  };
  const auto cost = [&](int64_t g) {
    const int64_t rows = starts[g + 1] - starts[g];
    return rows > 0 || job.groups_along_k ? rows + kRowsPerGroup : 0;
  };
  int64_t total = 0;
  for (int64_t g = 0; g < job.groups.count; ++g) total += cost(g);

  std::vector<int64_t> lone_groups, cost_before{0};
  for (int64_t g = 0; g < job.groups.count; ++g) {
    if (cost(g) > total / (kMaxLoneShare * thread_count())) {
      run(g);
    } else if (cost(g) > 0) {
      lone_groups.push_back(g);
      cost_before.push_back(cost_before.back() + cost(g));
    }
  }
  const int64_t per_row = job.gemm.n * std::max<int64_t>(job.width_of(kA), 1);
  parallel_for(cost_before.back(), kProductsPerThread / per_row, [&](int64_t begin, int64_t end) {
    auto next = std::lower_bound(cost_before.begin(), cost_before.end(), begin);
    for (; *next < end; ++next) run(lone_groups[next - cost_before.begin()]);
  });
}

}  // namespace

void run(const GroupedGemm& job) {
  run_groups(job, [](const Product& product, int64_t) { multiply(product); });
}

void run(const GroupedGemm& job, const PackedFactor& b) {
  run_groups(job, [&](const Product& product, int64_t group) { multiply(product, b, group); });
}

}  // namespace gpuops::cpu
