#include "kernels/common/line_tile.cuh"
#include "kernels/common/pdl.h"
#include "kernels/index/line_picker.cuh"
#include "kernels/launch.h"

namespace gpuops::kernels {
namespace {

// Threads are laid out along the result, so a warp packs as many short rows as fit.
template <class Share>
__global__ void __launch_bounds__(kCopyThreads)
    gather_kernel(const __grid_constant__ GatherLaunch job) {
  constexpr int kCount = Share::kPerThread;
  const Shares<kCount, 3> shares(blockIdx.x, job.shares, job.axes, job.rank);
  pdl_wait();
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

template <class Word>
__global__ void __launch_bounds__(kCopyThreads)
    staged_gather_kernel(const __grid_constant__ GatherLaunch job) {
  __shared__ Word16 shared[kStagedBytes / sizeof(Word16)];
  const Staging staging = job.staging;
  LinePicker<Word, kCopyThreads> picker(job);
  pdl_wait();
  picker.read_indices();
  for (uint32_t line = picker.first_line; line < picker.end_line; line += staging.lines_per_tile) {
    const uint32_t lines = smaller(staging.lines_per_tile, picker.end_line - line);
    char* const source = const_cast<char*>(picker.source(line));
    char* const tile = reinterpret_cast<char*>(shared) + address_of(source) % kWidestWord;
    if (line != picker.first_line) __syncthreads();
    move_lines<Word, true>({tile, source, job.axes[1].stride[kGatherSource], staging.line_bytes,
                            lines, picker.line_bytes()});
    __syncthreads();
    for (uint32_t l = 0; l < lines; ++l) picker.pick(line + l, tile + l * staging.line_bytes);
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
    return launch_pdl(job.cut.word == 1   ? staged_gather_kernel<uint8_t>
                      : job.cut.word == 2 ? staged_gather_kernel<uint16_t>
                                          : staged_gather_kernel<uint32_t>,
                      job.blocks, kCopyThreads, stream, job);
  }
  with_share_type(job.cut, [&](auto share) {
    launch_pdl(gather_kernel<decltype(share)>, job.blocks, kCopyThreads, stream, job);
  });
}

void check_indices(const Indices& indices, int64_t count, int64_t stride, Stream stream) {
  launch(check_kernel, ceil_div(count, kCopyThreads), kCopyThreads, stream, indices, count, stride);
}

}  // namespace gpuops::kernels
