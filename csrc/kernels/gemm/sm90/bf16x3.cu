// The bf16x3 split: float32 as three bfloat16 parts, smallest first. They hold all 24 bits exactly.
#include "base/word.h"
#include "kernels/gemm/sm90/launch.h"
#include "kernels/gemm/sm90/ptx.cuh"

namespace gpuops::kernels::sm90 {
namespace {

constexpr int kThreads = 256, kPerThread = 8;

// Rows run along whichever side of the parts is contiguous.
struct Splitting {
  Matrix source;
  int64_t source_batch_stride[kBatchAxes];
  Operand parts;
  int64_t rows, columns, batch_inner, count;
  bool loads_vectors;
};

__global__ void __launch_bounds__(kThreads) bf16x3_kernel(const __grid_constant__ Splitting job) {
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const Division in_row = divide(thread, ceil_div(job.columns, kPerThread));
  const Division row = divide(in_row.quotient, job.rows),
                 batch = divide(row.quotient, job.batch_inner);
  const int64_t column = in_row.remainder * kPerThread;
  pdl_wait();
  if (thread >= job.count) return;

  const float* from = job.source.at<float>(row.remainder, column) +
                      batch.remainder * job.source_batch_stride[0] +
                      batch.quotient * job.source_batch_stride[1];
  Pack<float, 4> values[2] = {};
  if (job.loads_vectors && column + kPerThread <= job.columns) {
    for (int i = 0; i < 2; ++i) values[i] = reinterpret_cast<const Pack<float, 4>*>(from)[i];
  } else {
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      if (column + i < job.columns) values[i / 4].at[i % 4] = from[i * job.source.column_stride];
    }
  }

  Word16 words[kBf16x3Parts];
#pragma unroll
  for (int pair = 0; pair < kPerThread / 2; ++pair) {
    float lower = kBf16x3Scale * values[pair / 2].at[pair % 2 * 2];
    float upper = kBf16x3Scale * values[pair / 2].at[pair % 2 * 2 + 1];
#pragma unroll
    for (int part = kBf16x3Parts - 1; part >= 0; --part) {
      const uint32_t rounded = words[part].at[pair] = narrow_pair<BFloat16>(lower, upper);
      lower -= bit_cast<float>(rounded << 16);
      upper -= bit_cast<float>(rounded & 0xffff0000);
    }
  }
  const Operand& parts = job.parts;
  BFloat16* to = reinterpret_cast<BFloat16*>(parts.data) + row.remainder * parts.pitch + column +
                 batch.remainder * parts.batch_stride[0] + batch.quotient * parts.batch_stride[1];
#pragma unroll
  for (int part = 0; part < kBf16x3Parts; ++part) {
    *reinterpret_cast<Word16*>(to + part * parts.part_stride) = words[part];
  }
}

}  // namespace

void clear_flag(uint32_t* flag, Stream stream) {
  check_status(cudaMemsetAsync(flag, 0, sizeof(*flag), static_cast<cudaStream_t>(stream)));
}

void split_bf16x3(const Matrix& source, const int64_t (&batch_stride)[kBatchAxes],
                  const Operand& parts, Stream stream) {
  const auto entries = [&](int axis) { return batch_stride[axis] ? parts.batch_size[axis] : 1; };
  Splitting job{parts.is_k_major ? source : source.transposed(),
                {batch_stride[0], batch_stride[1]},
                parts,
                parts.is_k_major ? parts.lines : parts.k,
                parts.is_k_major ? parts.k : parts.lines,
                entries(0)};
  job.count = ceil_div(job.columns, kPerThread) * job.rows * entries(0) * entries(1);
  const uint64_t strides = job.source.row_stride | batch_stride[0] | batch_stride[1];
  job.loads_vectors = job.source.column_stride == 1 &&
                      widest_word(address_of(source.data) | strides * sizeof(float)) == kWidestWord;
  launch_pdl(bf16x3_kernel, {ceil_div(job.count, kThreads), kThreads}, stream, job);
}

}  // namespace gpuops::kernels::sm90
