// A dense or grouped skinny product, which reads quantised weights as they are stored.
#include "kernels/gemm/sm80/skinny.cuh"
#include "kernels/launch.h"
#include "kernels/quantized/sm80/step.cuh"
#include "plan/gemm/tensor_cores.h"

namespace gpuops::kernels {
namespace {

// Blocks are numbered as [parts, strips]. A part is the rows of one pass.
struct PackedProduct {
  GroupedGemm job;
  GroupTable table;
  sm80::PackedWeights weights;
  FastDivider strips;
  bool stores_vectors;
};

template <class T, class Step>
__global__ void __launch_bounds__(Step::kWarps* sm80::kWarp, Step::kBlocksAtOnce)
    packed_kernel(const __grid_constant__ PackedProduct product) {
#if __CUDA_ARCH__ >= 800
  using Product = sm80::StripProduct<T, Step>;
  constexpr uint32_t kColumns = 2 * Step::kSide, kPrefetchedBytes = 512;
  const GemmLaunch& gemm = product.job.gemm;
  const GroupTable& table = product.table;
  const uint32_t number = product.strips.divide(blockIdx.x);
  const auto strip =
      sm80::Strip::of_neighbours(blockIdx.x - number * product.strips.divisor, Step::kSide, gemm.n);
  const int first = strip.first[0], n = gemm.n;
  // A dense product gets ready while the kernel ahead still runs.
  GroupPart part{0, number * Product::kRows, uint32_t(gemm.m)};
  if (table.starts) {
    pdl_wait();
    if (number >= table.parts()) return;
    part = table.part(number);
  } else if (threadIdx.x < smaller(int{kColumns}, n - first)) {
    product.weights.prefetch(first + threadIdx.x, kPrefetchedBytes);
  }
  const int count = smaller(part.end_row - part.first_row, Product::kRows);
  const typename Product::Rows rows([&](int i) -> const T* {
    const int64_t row = i < count ? product.job.picker.row_at(part.first_row + i) : -1;
    return row < 0 ? nullptr : gemm.matrix[kA].at<T>(row, 0);
  });
  Product sums(product.weights, part.group, strip, gemm.k);
  pdl_wait();
  sums.start();
  sums.multiply(rows);

  const Matrix bias = gemm.operand<T>(kBias, part.group, 0);
  for (uint32_t i = 4 * threadIdx.x; i < count * kColumns; i += 4 * blockDim.x) {
    const int own = i / kColumns, place = i % kColumns;
    const uint32_t row = part.first_row + own, column = first + place;
    Pack<float, 4> totals = Product::template sums<4>(own, place);
    const Results<float> results = apply_epilogue(totals.at, gemm.matrix[kBias].data, [&](int j) {
      return *bias.at<T>(row, smaller(column + j, n - 1));
    });
    if (product.stores_vectors) {
      if (column < n)
        *reinterpret_cast<Pack<T, 4>*>(gemm.matrix[kC].at<T>(row, column)) = results.pack<T, 4>();
      continue;
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (column + j < n)
        results.store<T>(j, gemm.matrix[kC], gemm.has_accumulator_result(), row, column + j);
    }
  }
#endif
}

template <class T, int Shape = 0>
void launch_packed(const PackedProduct& product, const SkinnyPlan& plan, Stream stream) {
  if constexpr (Shape + 1 < kSkinnyShapeCount) {
    if (plan.shape != Shape) return launch_packed<T, Shape + 1>(product, plan, stream);
  }
  sm80::with_codec<T>(product.weights.packed, [&](auto codec) {
    using Step = sm80::PackedStep<T, decltype(codec), Shape>;
    const int64_t parts =
        product.table.starts ? product.table.max_parts : ceil_div(product.job.gemm.m, plan.rows());
    allow_all_shared_memory<packed_kernel<T, Step>>();
    launch_pdl(packed_kernel<T, Step>,
               {parts * product.strips.divisor, plan.warps * sm80::kWarp,
                plan.warps * sm80::StripProduct<T, Step>::kSharedBytes},
               stream, product);
  });
}

}  // namespace

void multiply_packed(const GroupedGemm& job, const GroupTable& table, const PackedMatrices& weights,
                     const SkinnyPlan& plan, Stream stream) {
  const int columns = 16 * kSkinnyShapes[plan.shape].tiles;
  const PackedProduct product{job, table, sm80::PackedWeights::of(weights),
                              FastDivider::of(ceil_div(job.gemm.n, columns)),
                              has_vector_result(job.gemm)};
  with_type<Float16, BFloat16>(job.gemm.dtypes[kA], [&](auto value) {
    launch_packed<decltype(value)>(product, plan, stream);
  });
}

}  // namespace gpuops::kernels
