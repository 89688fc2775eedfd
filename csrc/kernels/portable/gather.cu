#include "kernels/launch.h"
#include "kernels/overlap.h"
#include "kernels/portable/indices.cuh"
#include "kernels/portable/line_tile.cuh"
#include "kernels/portable/shares.cuh"

namespace gpuops::kernels {
namespace {

// Threads are laid out along the result, so a warp packs as many short rows as fit.
template <class Share>
__global__ void __launch_bounds__(kCopyThreads)
    gather_kernel(const GPUOPS_IN_PLACE GatherLaunch job) {
  constexpr int kCount = Share::kPerThread;
  const Shares<kCount, 3> shares(blockIdx.x, job.shares, job.axes, job.rank);
  take_turn();
  int64_t index[kCount];
  load_indices(
      index, job.indices, [&shares](int i) { return shares.has(i); },
      [&shares](int i) { return shares.offset[i][kGatherIndex]; });

  RowFinder finder(job.indices);
  Share held[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int64_t row = shares.has(i) ? finder.row_of(index[i]) : -1;
    if (row < 0) continue;
    held[i].load(job.result + shares.offset[i][kGatherResult],
                 job.source + row * job.row_stride + shares.offset[i][kGatherSource],
                 shares.number[i], job.run);
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (!shares.has(i)) continue;
    held[i].store(job.result + shares.offset[i][kGatherResult], shares.number[i], job.run);
  }
  finder.finish();
}

// Each thread keeps its indices in registers, and picks from line after line in shared memory.
template <class Word>
__global__ void __launch_bounds__(kCopyThreads)
    staged_gather_kernel(const GPUOPS_IN_PLACE GatherLaunch job) {
  __shared__ Word16 shared[kStagedBytes / sizeof(Word16)];
  const Axis32<3> along = job.axes[0], across = job.axes[1];
  const Staging staging = job.staging;
  const uint32_t stretches = ceil_div(along.size.divisor, kStagedIndices);
  const uint32_t bands = ceil_div(across.size.divisor, staging.lines_per_block);
  const uint32_t first = blockIdx.x % stretches * kStagedIndices + threadIdx.x;
  const uint32_t first_line = blockIdx.x / stretches % bands * staging.lines_per_block;
  const uint32_t end_line = smaller(first_line + staging.lines_per_block, across.size.divisor);
  uint32_t outer[1] = {blockIdx.x / stretches / bands};
  uint32_t origin[1][3] = {};
  add_offsets(origin, outer, job.axes + 2, job.rank - 2);
  take_turn();

  // A place is a byte offset in the line, or -1. Indices load in halves, to spare registers.
  constexpr int kHalf = kStagedIndicesPerThread / 2;
  int32_t place[kStagedIndicesPerThread];
  RowFinder finder(job.indices);
#pragma unroll
  for (int half = 0; half < kStagedIndicesPerThread; half += kHalf) {
    const uint32_t start = first + half * kCopyThreads, base = origin[0][kGatherIndex];
    const auto has = [start, along](int i) {
      return start + i * kCopyThreads < along.size.divisor;
    };
    int64_t index[kHalf];
    load_indices(index, job.indices, has, [start, base, along](int i) {
      return base + (start + i * kCopyThreads) * along.stride[kGatherIndex];
    });
#pragma unroll
    for (int i = 0; i < kHalf; ++i) {
      place[half + i] =
          has(i) ? static_cast<int32_t>(finder.row_of(index[i])) * int{sizeof(Word)} : -1;
    }
  }
  finder.finish();

  for (uint32_t line = first_line; line < end_line; line += staging.lines_per_tile) {
    const uint32_t lines = smaller(staging.lines_per_tile, end_line - line);
    const uint32_t pitch = across.stride[kGatherSource];
    const char* source = job.source + origin[0][kGatherSource] + line * pitch;
    char* const tile = reinterpret_cast<char*>(shared) + address_of(source) % kWidestWord;
    if (line != first_line) __syncthreads();
    move_lines<Word, true>({tile, const_cast<char*>(source), pitch, staging.line_bytes, lines,
                            static_cast<uint32_t>(job.indices.bound * sizeof(Word))});
    __syncthreads();
    for (uint32_t l = 0; l < lines; ++l) {
      const char* staged = tile + l * staging.line_bytes;
      Word* result = reinterpret_cast<Word*>(job.result + origin[0][kGatherResult] +
                                             (line + l) * across.stride[kGatherResult]) +
                     first;
#pragma unroll
      for (int i = 0; i < kStagedIndicesPerThread; ++i) {
        if (first + i * kCopyThreads >= along.size.divisor) break;
        result[i * kCopyThreads] =
            place[i] < 0 ? 0 : *reinterpret_cast<const Word*>(staged + place[i]);
      }
    }
  }
}

__global__ void check_kernel(const Indices indices, int64_t count, int64_t stride) {
  RowFinder finder(indices);
  const int64_t i = int64_t{blockIdx.x} * kCopyThreads + threadIdx.x;
  if (i < count) finder.row_of(indices.load(i * stride));
  finder.finish();
}

}  // namespace

void gather(const GatherLaunch& job, Stream stream) {
  if (job.is_staged) {
    return launch_overlapping(job.cut.word == 1   ? staged_gather_kernel<uint8_t>
                              : job.cut.word == 2 ? staged_gather_kernel<uint16_t>
                                                  : staged_gather_kernel<uint32_t>,
                              job.blocks, kCopyThreads, stream, job);
  }
  with_share_type(job.cut, [&](auto share) {
    launch_overlapping(gather_kernel<decltype(share)>, job.blocks, kCopyThreads, stream, job);
  });
}

void check_indices(const Indices& indices, int64_t count, int64_t stride, Stream stream) {
  launch(check_kernel, ceil_div(count, kCopyThreads), kCopyThreads, stream, indices, count, stride);
}

}  // namespace gpuops::kernels
