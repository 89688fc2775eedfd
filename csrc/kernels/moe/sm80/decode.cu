// An expert layer's products when each expert has a few tokens. The work is reading the weights, so
// they go from memory straight into the registers of mma.sync, as its 16-row side, and the tokens
// are its 8-column side. A block takes a strip of one expert's columns, and its warps share out K.
// To be invariant they sum it in order, which gives the bits that the grouped kernels give.
#include "kernels/gemm/epilogue.cuh"
#include "kernels/gemm/sm80/ptx.cuh"
#include "kernels/launch.h"

// Before 8.0 the kernel is empty, which leaves its parts unused.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#pragma nv_diag_suppress declared_but_not_referenced
#endif

namespace gpuops::kernels {
namespace {

using sm80::kWarp, sm80::lane, sm80::mma;

// Each weight is read once, so it passes L1 by. The load must be coherent: the kernel ahead may
// have written the weights after this one was launched.
GPUOPS_DEVICE Word16 load_streaming(const void* from, bool exists) {
  Word16 word = {};
  if (exists) {
    asm volatile("ld.global.L1::no_allocate.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(word.at[0]), "=r"(word.at[1]), "=r"(word.at[2]), "=r"(word.at[3])
                 : "l"(from));
  }
  return word;
}

// A strip is two sides of kSide columns: gates and their values, or else neighbours.
struct Strip {
  int32_t first[2], end[2];
};

// Among four neighbouring lanes, word j of lane i changes places with word i of lane j.
GPUOPS_DEVICE void transpose_in_quad(Word16& words) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int bit = 1 + i / 2, low = i % 2 * (3 - bit);
    const bool is_high = lane() & bit;
    const uint32_t taken = __shfl_xor_sync(~0u, is_high ? words.at[low] : words.at[low + bit], bit);
    if (is_high) words.at[low] = taken;
    if (!is_high) words.at[low + bit] = taken;
  }
}

// One warp's step, for each way that weights lie. Either is eight loads a lane, in whole cache
// lines. Which k a lane holds changes only the rounding, as long as weights and tokens agree.

template <class T, bool InOrder>
struct KMajorStep {
  static constexpr int kSide = 16, kStepK = 64, kWarps = 4, kTiles = 2;
  Word16 held[2][2][2];  // [side][upper 8 columns][second 32 of K]
  Word16 x[2];

  GPUOPS_DEVICE void load(const Matrix& weight, const Strip& strip, int k, int end_k) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int column = strip.first[i / 4] + i / 2 % 2 * 8 + lane() / 4;
      const int own_k = k + i % 2 * 32 + lane() % 4 * 8;
      held[i / 4][i / 2 % 2][i % 2] = load_streaming(weight.at<T>(0, column) + own_k,
                                                     column < strip.end[i / 4] && own_k < end_k);
    }
  }

  GPUOPS_DEVICE void load_token(const T* row, int k, int end_k) {
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const int own_k = k + second * 32 + lane() % 4 * 8;
      x[second] = row && own_k < end_k ? *reinterpret_cast<const Word16*>(row + own_k) : Word16{};
    }
    if constexpr (InOrder) {
#pragma unroll
      for (int i = 0; i < 8; ++i) transpose_in_quad(held[i / 4][i / 2 % 2][i % 2]);
      transpose_in_quad(x[0]), transpose_in_quad(x[1]);
    }
  }

  GPUOPS_DEVICE void multiply(float (&acc)[kTiles][4]) const {
#pragma unroll
    for (int second = 0; second < 2; ++second) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t* lower = held[i % 2][0][second].at + i / 2 * 2;
        const uint32_t* upper = held[i % 2][1][second].at + i / 2 * 2;
        mma<T>(acc[i % 2], {lower[0], upper[0], lower[1], upper[1]}, x[second].at[i / 2 * 2],
               x[second].at[i / 2 * 2 + 1]);
      }
    }
  }

  // In the strip, of acc[tile][i].
  static GPUOPS_DEVICE int column_of(int tile, int i) { return 16 * tile + i / 2 * 8 + lane() / 4; }
};

template <class T>
struct NMajorStep {
  static constexpr int kSide = 64, kStepK = 16, kWarps = 8, kTiles = 8;
  Word16 held[2][4];  // [side][k]
  uint32_t x[2];

  GPUOPS_DEVICE void load(const Matrix& weight, const Strip& strip, int k, int end_k) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int column = strip.first[i / 4] + lane() / 4 * 8,
                own_k = k + i % 4 / 2 * 8 + lane() % 4 * 2 + i % 2;
      held[i / 4][i % 4] = load_streaming(weight.at<T>(own_k, 0) + column,
                                          column < strip.end[i / 4] && own_k < end_k);
    }
  }

  GPUOPS_DEVICE void load_token(const T* row, int k, int end_k) {
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const int own_k = k + second * 8 + lane() % 4 * 2;
      x[second] = row && own_k < end_k ? *reinterpret_cast<const uint32_t*>(row + own_k) : 0;
    }
  }

  GPUOPS_DEVICE void multiply(float (&acc)[kTiles][4]) const {
    constexpr uint32_t kLowHalves = 0x5410, kHighHalves = 0x7632;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const auto pair = [&](int first_k, uint32_t halves) {
        const Word16* side = held[tile / 4];
        return __byte_perm(side[first_k].at[tile % 4], side[first_k + 1].at[tile % 4], halves);
      };
      mma<T>(acc[tile],
             {pair(0, kLowHalves), pair(0, kHighHalves), pair(2, kLowHalves), pair(2, kHighHalves)},
             x[0], x[1]);
    }
  }

  static GPUOPS_DEVICE int column_of(int tile, int i) {
    return tile / 4 * kSide + lane() / 4 * 8 + tile % 4 * 2 + i / 2;
  }
};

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

template <class T>
GPUOPS_DEVICE void store_column(const Decoding& job, float (&sums)[2], const Strip& strip,
                                int offset, int64_t expert, uint32_t assignment) {
  const DecodeProduct& product = job.product;
  const Activation activation = product.activation;
  const int64_t width = product.n / activation.halves();
  const auto exists = [&](int side) { return strip.first[side] + offset < strip.end[side]; };
  const T* const bias = product.bias.at<T>(0, offset) + expert * product.bias_stride;
  const Results<float> results = apply_epilogue(sums, product.bias.data, [&](int side) {
    return exists(side) ? bias[strip.first[side] * product.bias.column_stride] : T{};
  });
  const auto store = [&](char* tensor, int64_t row_start, int sides) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      if (side < sides && exists(side))
        reinterpret_cast<T*>(tensor)[row_start + strip.first[side] + offset] = results.at<T>(side);
    }
  };
  if (job.preactivation)
    store(job.preactivation, job.kept_inverse_order[assignment] * product.n, 2);
  if (activation.is_gated) {
    results.activate<1>(activation, Results<float>(sums + 1));
  } else {
    results.activate<2>(activation, results);
  }
  store(product.result, assignment * width, 3 - activation.halves());
}

// The warps load side by side, and multiply in turn: each hands its sums to the next. The warp with
// the last step keeps them, and the others keep zeros.
template <class Step>
GPUOPS_DEVICE void multiply_in_turn(const Step& step, float (&acc)[Step::kTiles][4], bool is_first,
                                    bool is_last) {
  __shared__ float4 handed[Step::kTiles][kWarp];
  const int warp = threadIdx.x / kWarp;
  if (!is_first) {
    sm80::bar_sync(1 + warp, 2 * kWarp);
#pragma unroll
    for (int tile = 0; tile < Step::kTiles; ++tile) {
      const float4 sums = handed[tile][lane()];
      memcpy(acc[tile], &sums, sizeof(sums));
    }
  }
  step.multiply(acc);
  if (is_last) return;
#pragma unroll
  for (int tile = 0; tile < Step::kTiles; ++tile) {
    handed[tile][lane()] = {acc[tile][0], acc[tile][1], acc[tile][2], acc[tile][3]};
    acc[tile][0] = acc[tile][1] = acc[tile][2] = acc[tile][3] = 0;
  }
  sm80::bar_arrive(1 + (warp + 1) % Step::kWarps, 2 * kWarp);
}

template <class T, class Step, bool InOrder>
__global__ void __launch_bounds__(Step::kWarps* kWarp)
    decode_kernel(const __grid_constant__ Decoding job) {
#if __CUDA_ARCH__ >= 800
  constexpr int kSide = Step::kSide;
  __shared__ uint16_t list[kMaxDecodedAssignments];
  __shared__ float partial[Step::kWarps][kDecodedAtOnce][2 * kSide + 4];
  const DecodeProduct& product = job.product;
  const uint32_t task = job.strips.divide(blockIdx.x);
  const int number = blockIdx.x - task * job.strips.divisor, n = product.n, end_k = product.k;
  const Strip strip = product.activation.is_gated
                          ? Strip{{number * kSide, n / 2 + number * kSide}, {n / 2, n}}
                          : Strip{{2 * number * kSide, (2 * number + 1) * kSide}, {n, n}};
  const int warp = threadIdx.x / kWarp, first_k = warp * Step::kStepK;
  // If the grouped kernel sums the last step of K first, that takes up the first `lead` of k.
  const int lead = InOrder ? round_up(job.leading_step, Step::kStepK) : 0;
  const int last_k = lead ? (end_k - 1) / job.leading_step * job.leading_step : end_k;
  const auto start_of = [&](int k) { return InOrder && k < lead ? last_k + k : k - lead; };
  const auto end_of = [&](int k) { return InOrder && k < lead ? end_k : last_k; };

  // The second product starts only once the first has waited, so the ids and the weights are
  // complete by then. It loads its first step while the first product still runs.
  if (!job.follows_own_kernel) pdl_wait();
  int64_t expert;
  const uint32_t count = list_assignments(list, expert, job, task);
  Matrix weight = product.weight;
  weight.data += expert * product.weight_stride * sizeof(T);
  Step step;
  step.load(weight, strip, start_of(first_k), count > 0 ? end_of(first_k) : 0);
  if (job.follows_own_kernel) pdl_wait();

  for (uint32_t first = 0; first < count; first += kDecodedAtOnce) {
    const T* const row =
        first + lane() / 4 < count
            ? product.rows.at<T>(job.assignments_per_row.divide(list[first + lane() / 4]), 0)
            : nullptr;
    float acc[Step::kTiles][4] = {};
    for (int k = first_k; k < lead + last_k; k += Step::kWarps * Step::kStepK) {
      if (first > 0 || k > first_k) step.load(weight, strip, start_of(k), end_of(k));
      step.load_token(row, start_of(k), end_of(k));
      if constexpr (InOrder) {
        multiply_in_turn(step, acc, k == 0, k + Step::kStepK >= lead + last_k);
      } else {
        step.multiply(acc);
      }
    }

    if (first > 0) __syncthreads();
#pragma unroll
    for (int i = 0; i < Step::kTiles * 4; ++i)
      partial[warp][lane() % 4 * 2 + i % 2][Step::column_of(i / 4, i % 4)] = acc[i / 4][i % 4];
    __syncthreads();
    for (int i = threadIdx.x; i < smaller(count - first, kDecodedAtOnce) * kSide; i += blockDim.x) {
      float sums[2] = {};
#pragma unroll
      for (int w = 0; w < 2 * Step::kWarps; ++w)
        sums[w % 2] += partial[w / 2][i / kSide][w % 2 * kSide + i % kSide];
      store_column<T>(job, sums, strip, i % kSide, expert, list[first + i / kSide]);
    }
  }
#endif
}

template <class T, class Step, bool InOrder>
void launch_decoding(Decoding job, Stream stream) {
  const DecodeProduct& product = job.product;
  job.strips = FastDivider::of(ceil_div(product.n, 2 * Step::kSide));
  job.assignments_per_row = FastDivider::of(product.assignments_per_row);
  launch_pdl(decode_kernel<T, Step, InOrder>,
             smaller(job.assignments, job.ids.bound) * job.strips.divisor, Step::kWarps * kWarp,
             stream, job);
}

template <class T, bool InOrder>
void launch_layout(const Decoding& job, Stream stream) {
  job.product.weight.row_stride == 1
      ? launch_decoding<T, KMajorStep<T, InOrder>, InOrder>(job, stream)
      : launch_decoding<T, NMajorStep<T>, InOrder>(job, stream);
}

}  // namespace

void decode_experts(const DecodeJob& job, int leading_step, Stream stream) {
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
      (job.is_invariant ? launch_layout<T, true> : launch_layout<T, false>)(each, stream);
    }
  });
}

}  // namespace gpuops::kernels
