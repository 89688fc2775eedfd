// An expert layer's products when each expert has a few tokens. They are skinny products whose
// blocks find their own tokens, so nothing is sorted.
#include "kernels/gemm/sm80/skinny.cuh"
#include "kernels/launch.h"
#include "kernels/quantized/sm80/step.cuh"

// Before 8.0 the kernel is empty, which leaves its parts unused.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#pragma nv_diag_suppress declared_but_not_referenced
#endif

namespace gpuops::kernels {
namespace {

using sm80::Strip;

// Blocks are numbered as [tasks, strips]. A task is an expert, or if there are fewer assignments
// than experts, an assignment, which serves its expert if it is the first to name it.
struct Decoding {
  DecodeProduct product;
  Indices ids;
  uint32_t assignments;
  FastDivider strips, assignments_per_row;
  bool follows_own_kernel;
  int32_t* inverse_order;
  char* preactivation;
  const int32_t* kept_inverse_order;
  int leading_step;

  GPUOPS_DEVICE int64_t expert_of(uint32_t assignment) const {
    return ids.row_of(ids.load(assignment * (ids.is_int64 ? 8 : 4)));
  }
};

// Lists the assignments of the task's expert, and returns their number. Their order changes no sum.
GPUOPS_DEVICE uint32_t list_assignments(uint16_t* list, int64_t& expert, const Decoding& job,
                                        uint32_t task) {
  __shared__ uint32_t count;
  if (threadIdx.x == 0) count = 0;
  const bool task_is_assignment = job.assignments < job.ids.bound;
  expert = task_is_assignment ? job.expert_of(task) : task;
  __syncthreads();
  bool is_served = expert < 0;
  for (uint32_t p = threadIdx.x; p < job.assignments; p += blockDim.x) {
    const int64_t own = job.expert_of(p);
    if (blockIdx.x == 0 && job.inverse_order)
      job.inverse_order[p] = own < 0 ? -1 : static_cast<int32_t>(p);
    if (own != expert) continue;
    list[atomicAdd(&count, 1)] = p;
    is_served |= task_is_assignment && p < task;
  }
  return __syncthreads_or(is_served) ? 0 : count;
}

// Two sums of one assignment: a gate and its value, or else any two. A column past the edge is -1.
template <class T>
GPUOPS_DEVICE void store_pair(const Decoding& job, float (&sums)[2], const int (&columns)[2],
                              int64_t expert, uint32_t assignment) {
  const DecodeProduct& product = job.product;
  const Activation& activation = product.activation;
  const T* const bias = product.bias.at<T>(0, 0) + expert * product.bias_stride;
  const Results<float> results = apply_epilogue(sums, product.bias.data, [&](int i) {
    return columns[i] < 0 ? T{} : bias[columns[i] * product.bias.column_stride];
  });
  const auto store = [&](char* tensor, int64_t row_start, int count, bool is_halved) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (i < count && columns[i] >= 0)
        reinterpret_cast<T*>(tensor)[row_start + (columns[i] >> is_halved)] = results.at<T>(i);
    }
  };
  if (job.preactivation)
    store(job.preactivation, job.kept_inverse_order[assignment] * product.n, 2, false);
  const int count = activation.is_gated ? 1 : 2;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (i == count) break;
    const float value = activation.is_gated ? sums[1] : 1;
    sums[i] = any_derivatives<DeviceMath<float>>(activation, 0.0f, sums[i], value).result;
  }
  store(product.result, assignment * (product.n >> activation.is_gated), count,
        activation.alternates());
}

template <class T, class Step, bool InOrder>
__global__ void __launch_bounds__(Step::kWarps* sm80::kWarp, Step::kBlocksAtOnce)
    decode_kernel(const __grid_constant__ Decoding job,
                  const __grid_constant__ typename Step::Weights weights) {
#if __CUDA_ARCH__ >= 800
  using Product = sm80::StripProduct<T, Step, InOrder>;
  constexpr int kSide = Step::kSide;
  __shared__ uint16_t list[kMaxDecodedAssignments];
  const DecodeProduct& product = job.product;
  const uint32_t task = job.strips.divide(blockIdx.x);
  const int number = blockIdx.x - task * job.strips.divisor;
  const bool alternates = product.activation.alternates();
  const Strip strip = product.activation.is_gated && !alternates
                          ? Strip::of_halves(number, kSide, product.n)
                          : Strip::of_neighbours(number, kSide, product.n);

  // The second product starts only once the first has waited, so the ids and the weights are
  // complete by then. It loads its first step while the first product still runs.
  if (!job.follows_own_kernel) pdl_wait();
  int64_t expert;
  const uint32_t count = list_assignments(list, expert, job, task);
  Product sums(weights, expert, strip, product.k, job.leading_step);
  if (count > 0) sums.start();
  if (job.follows_own_kernel) pdl_wait();

  for (uint32_t first = 0; first < count; first += Product::kRows) {
    if (first > 0) sums.start(), __syncthreads();
    sums.multiply(typename Product::Rows([&](int i) -> const T* {
      return first + i < count
                 ? product.rows.at<T>(job.assignments_per_row.divide(list[first + i]), 0)
                 : nullptr;
    }));
    for (int i = threadIdx.x; i < smaller(count - first, Product::kRows) * kSide; i += blockDim.x) {
      float pair[2];
      int columns[2];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const int place = alternates ? i % kSide * 2 + j : j * kSide + i % kSide;
        const int column = alternates ? strip.first[0] + place : strip.first[j] + i % kSide;
        pair[j] = Product::sums(i / kSide, place).at[0],
        columns[j] = column < strip.end[j] ? column : -1;
      }
      store_pair<T>(job, pair, columns, expert, list[first + i / kSide]);
    }
  }
#endif
}

template <class T, class Step, bool InOrder = false>
void launch_decoding(Decoding job, const typename Step::Weights& weights, const Chip& chip,
                     Stream stream) {
  const DecodeProduct& product = job.product;
  job.strips = FastDivider::of(ceil_div(product.n, 2 * Step::kSide));
  job.assignments_per_row = FastDivider::of(product.assignments_per_row);
  const int64_t blocks = smaller(job.assignments, job.ids.bound) * job.strips.divisor;
  const int warps =
      Step::kTakesFewerWarps ? decoding_warps(blocks, product.packed.packed, chip) : Step::kWarps;
  launch_pdl(decode_kernel<T, Step, InOrder>,
             {blocks, warps * sm80::kWarp, warps * sm80::StripProduct<T, Step>::kSharedBytes},
             stream, job, weights);
}

template <class T, bool InOrder>
void launch_plain(const Decoding& job, const Chip& chip, Stream stream) {
  const sm80::PlainWeights weights{job.product.weight, job.product.weight_stride};
  weights.first.row_stride == 1
      ? launch_decoding<T, sm80::KMajorStep<T>, InOrder>(job, weights, chip, stream)
      : launch_decoding<T, sm80::NMajorStep<T>, InOrder>(job, weights, chip, stream);
}

template <class T>
void launch_packed(const Decoding& job, const Chip& chip, Stream stream) {
  const PackedMatrices& packed = job.product.packed.packed;
  sm80::with_codec<T>(packed, [&](auto codec) {
    launch_decoding<T, sm80::PackedStep<T, decltype(codec), kDecodingShape>>(
        job, sm80::PackedWeights::of(packed), chip, stream);
  });
}

}  // namespace

void decode_experts(const DecodeJob& job, int leading_step, const Chip& chip, Stream stream) {
  const auto assignments = static_cast<uint32_t>(job.assignments);
  const Decoding both[] = {{job.up,
                            job.ids,
                            assignments,
                            {},
                            {},
                            false,
                            job.inverse_order,
                            job.preactivation,
                            job.kept_inverse_order},
                           {job.down, job.ids, assignments, {}, {}, true}};
  with_type<Float16, BFloat16>(job.dtype, [&](auto value) {
    using T = decltype(value);
    for (Decoding each : both) {
      each.leading_step = leading_step;
      (each.product.is_packed() ? launch_packed<T>
       : job.is_invariant       ? launch_plain<T, true>
                                : launch_plain<T, false>)(each, chip, stream);
    }
  });
}

}  // namespace gpuops::kernels
