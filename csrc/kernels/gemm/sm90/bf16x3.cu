// float32 as three bfloat16 planes, smallest first. Three times eight bits hold all 24 exactly.
#include "base/word.h"
#include "kernels/gemm/sm90/launch.h"
#include "kernels/gemm/sm90/ptx.cuh"

namespace gpuops::kernels::hopper {
namespace {

constexpr int kThreads = 256, kPerThread = 8;

// Rows run along whichever side of the planes is contiguous.
struct Splitting {
  Matrix source;
  int64_t source_batch_stride[kBatchAxes];
  Operand planes;
  int64_t rows, columns, batch_inner, count;
  bool loads_vectors;
};

__global__ void __launch_bounds__(kThreads) planes_kernel(const __grid_constant__ Splitting job) {
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const Division in_row = divide(thread, ceil_div(job.columns, kPerThread));
  const Division row = divide(in_row.quotient, job.rows),
                 batch = divide(row.quotient, job.batch_inner);
  const int64_t column = in_row.remainder * kPerThread;
  take_turn();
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

  Word16 parts[kFloatPlanes];
#pragma unroll
  for (int pair = 0; pair < kPerThread / 2; ++pair) {
    float lower = kPlaneScale * values[pair / 2].at[pair % 2 * 2];
    float upper = kPlaneScale * values[pair / 2].at[pair % 2 * 2 + 1];
#pragma unroll
    for (int plane = kFloatPlanes - 1; plane >= 0; --plane) {
      const uint32_t rounded = parts[plane].at[pair] = round_pair<BFloat16>(lower, upper);
      lower -= bit_cast<float>(rounded << 16);
      upper -= bit_cast<float>(rounded & 0xffff0000);
    }
  }
  const Operand& planes = job.planes;
  BFloat16* to = reinterpret_cast<BFloat16*>(planes.data) + row.remainder * planes.pitch + column +
                 batch.remainder * planes.batch_stride[0] + batch.quotient * planes.batch_stride[1];
#pragma unroll
  for (int plane = 0; plane < kFloatPlanes; ++plane) {
    *reinterpret_cast<Word16*>(to + plane * planes.plane_stride) = parts[plane];
  }
}

}  // namespace

void clear_flag(uint32_t* flag, Stream stream) {
  check_status(cudaMemsetAsync(flag, 0, sizeof(*flag), static_cast<cudaStream_t>(stream)));
}

void split_into_planes(const Matrix& source, const int64_t (&batch_stride)[kBatchAxes],
                       const Operand& planes, Stream stream) {
  const auto entries = [&](int axis) { return batch_stride[axis] ? planes.batch_size[axis] : 1; };
  Splitting job{planes.is_deep ? source : source.transposed(),
                {batch_stride[0], batch_stride[1]},
                planes,
                planes.is_deep ? planes.lines : planes.depth,
                planes.is_deep ? planes.depth : planes.lines,
                entries(0)};
  job.count = ceil_div(job.columns, kPerThread) * job.rows * entries(0) * entries(1);
  const uint64_t strides = job.source.row_stride | batch_stride[0] | batch_stride[1];
  job.loads_vectors = job.source.column_stride == 1 &&
                      widest_word(address_of(source.data) | strides * sizeof(float)) == kWidestWord;
  launch_overlapping(planes_kernel, {ceil_div(job.count, kThreads), kThreads}, stream, job);
}

}  // namespace gpuops::kernels::hopper
