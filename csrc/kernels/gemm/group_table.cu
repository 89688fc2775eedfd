// The first and the last kernel of every grouped product. plan/gemm/grouped_launch.h has the
// design.
#include "base/word.h"
#include "kernels/common/block.cuh"
#include "kernels/common/indices.cuh"
#include "kernels/common/pdl.h"
#include "kernels/gemm/epilogue.cuh"
#include "kernels/launch.h"

namespace gpuops::kernels {
namespace {

constexpr int kGroupThreads = 256;
constexpr int kCheckedPerThread = 8;
// Blocks that share a loop, beyond which they would only take longer to start.
constexpr int kLoopingBlocksPerSm = 4;

// Each thread takes a stretch of groups. Bad offsets leave a table without parts.
GPUOPS_DEVICE void count_parts(const GroupedGemm& job, const GroupTable& table) {
  __shared__ uint32_t first_bad;
  const uint32_t stretch = ceil_div(table.groups, kGroupThreads);
  const uint32_t first = smaller(threadIdx.x * stretch, table.groups);
  const uint32_t end = smaller(first + stretch, table.groups);
  const auto parts_of = [&](uint32_t g) {
    const auto rows = static_cast<uint32_t>(job.groups.end(g) - job.groups.start(g));
    return larger(ceil_div(rows, table.part_rows), job.groups_along_k ? 1u : 0u);
  };
  if (threadIdx.x == 0) first_bad = table.groups;
  __syncthreads();

  uint32_t own = 0;
  for (uint32_t g = first; g < end; ++g) {
    if (!job.groups.allows(g, job.groups.start(g), job.groups.end(g))) {
      atomicMin(&first_bad, g);
      break;
    }
    own += parts_of(g);
  }
  const uint32_t before = exclusive_prefix_sum<kGroupThreads>(own);

  const bool is_valid = first_bad == table.groups;
  if (threadIdx.x == 0) table.starts[0] = {};
  for (uint32_t g = first, parts = before; g < end; ++g) {
    table.starts[g + 1] =
        is_valid ? GroupStart{static_cast<uint32_t>(job.groups.end(g)), parts += parts_of(g)}
                 : GroupStart{};
  }
  if (!is_valid && threadIdx.x == 0) report_bad_offset(job.groups, first_bad);
}

GPUOPS_DEVICE void check_picks(const RowPicker& picker, int64_t rows, int64_t thread,
                               int64_t threads) {
  RowFinder finder(picker.indices);
  for (int64_t first = thread; first < rows; first += kCheckedPerThread * threads) {
    const auto has = [=](int i) { return first + i * threads < rows; };
    const int64_t stride = picker.stride;
    int64_t index[kCheckedPerThread];
    load_indices(index, picker.indices, has, [=](int i) { return (first + i * threads) * stride; });
#pragma unroll
    for (int i = 0; i < kCheckedPerThread; ++i) {
      if (has(i)) finder.row_of(index[i]);
    }
  }
  finder.finish();
}

// A result is contiguous and aligned, so the rows past the last offset are one stretch of it.
GPUOPS_DEVICE void clear_spare_rows(const GroupedGemm& job, const ClearedRows& rows, int64_t thread,
                                    int64_t threads) {
  const int64_t last = job.groups.start(job.groups.count);
  if (!job.groups.rises(0, last)) return;
  const int64_t begin = last * rows.row_bytes, end = job.groups.rows() * rows.row_bytes;
  char* const result = rows.data;
  for (int64_t at = (begin / kWidestWord + thread) * kWidestWord; at < end;
       at += threads * kWidestWord) {
    if (at >= begin && at + kWidestWord <= end) {
      *reinterpret_cast<Word16*>(result + at) = {};
    } else {
      for (int64_t i = larger(at, begin); i < smaller(at + kWidestWord, end); ++i) result[i] = 0;
    }
  }
}

__global__ void __launch_bounds__(kGroupThreads)
    table_kernel(const __grid_constant__ GroupedGemm job, const GroupTable table,
                 const __grid_constant__ SpareRows spare) {
  pdl_wait();
  if (blockIdx.x == 0) return count_parts(job, table);
  const int64_t thread = int64_t{blockIdx.x - 1} * kGroupThreads + threadIdx.x;
  const int64_t threads = int64_t{gridDim.x - 1} * kGroupThreads;
  if (job.picker.has_index() && fails_outside(job.picker.indices.mode)) {
    check_picks(job.picker, job.groups.rows(), thread, threads);
  }
  for (const ClearedRows& rows : spare.of) clear_spare_rows(job, rows, thread, threads);
}

// A group of several parts holds a row whose number is a multiple of part_rows. The blocks of the
// first such row add up the group.
template <class T>
__global__ void __launch_bounds__(kGroupThreads)
    group_partials_kernel(const __grid_constant__ GemmLaunch gemm, const GroupTable table,
                          uint32_t blocks_per_row) {
  pdl_wait();
  const uint32_t row = blockIdx.x / blocks_per_row * table.part_rows;
  const GroupPart group = table.group(table.find(&GroupStart::row, row));
  if (group.parts < 2 || row >= group.first_row + table.part_rows) return;
  const Matrix c = gemm.operand<T>(kC, group.group, 0);
  for (int64_t i = blockIdx.x % blocks_per_row * kGroupThreads + threadIdx.x; i < gemm.m * gemm.n;
       i += blocks_per_row * kGroupThreads) {
    const Division place = divide(i, gemm.n);
    AccOf<T> sum[1] = {};
#pragma unroll 4
    for (uint32_t part = group.first_part; part < group.first_part + group.parts; ++part) {
      const Matrix partial = table.partial_sums<AccOf<T>>(gemm, group, part);
      sum[0] += *partial.at<AccOf<T>>(place.quotient, place.remainder);
    }
    *c.at<T>(place.quotient, place.remainder) =
        apply_epilogue(sum, false, [](int) { return T{}; }).template at<T>(0);
  }
}

}  // namespace

void make_group_table(const GroupedGemm& job, const GroupTable& table, const SpareRows& spare,
                      const Chip& chip, Stream stream) {
  const int64_t words = job.groups.rows() * (1 + spare.of[0].row_bytes / kWidestWord);
  const int64_t helpers = smaller(ceil_div(words, kGroupThreads * kCheckedPerThread),
                                  kLoopingBlocksPerSm * chip.sm_count);
  launch_pdl(table_kernel, 1 + helpers, kGroupThreads, stream, job, table, spare);
}

void sum_group_partials(const GroupedGemm& job, const GroupTable& table, const Chip& chip,
                        Stream stream) {
  const auto blocks_per_row = static_cast<uint32_t>(smaller(
      ceil_div(job.gemm.m * job.gemm.n, 4 * kGroupThreads), kLoopingBlocksPerSm * chip.sm_count));
  with_float_type(job.gemm.dtypes[kA], [&](auto value) {
    launch_pdl(group_partials_kernel<decltype(value)>,
               ceil_div(job.groups.rows(), table.part_rows) * blocks_per_row, kGroupThreads, stream,
               job.gemm, table, blocks_per_row);
  });
}

}  // namespace gpuops::kernels
