// A dense or grouped skinny product, which reads quantised weights as they are stored.
#include "kernels/gemm/sm80/skinny.cuh"
#include "kernels/launch.h"
#include "kernels/quantized/sm80/step.cuh"

namespace gpuops::kernels {
namespace {

// Blocks are numbered as [parts, strips]. A part is the rows of one pass.
struct PackedProduct {
  GroupedGemm job;
  GroupTable table;
  sm80::PackedWeights weights;
  FastDivider strips;
};

template <class T, class Step>
__global__ void __launch_bounds__(Step::kWarps* sm80::kWarp, Step::kBlocksAtOnce)
    packed_kernel(const __grid_constant__ PackedProduct product) {
#if __CUDA_ARCH__ >= 800
  using Product = sm80::StripProduct<T, Step>;
  constexpr int kColumns = 2 * Step::kSide;
  const GemmLaunch& gemm = product.job.gemm;
  const GroupTable& table = product.table;
  const uint32_t number = product.strips.divide(blockIdx.x);
  const auto strip =
      sm80::Strip::of_neighbours(blockIdx.x - number * product.strips.divisor, Step::kSide, gemm.n);
  pdl_wait();
  if (table.starts && number >= table.parts()) return;
  const GroupPart part =
      table.starts ? table.part(number) : GroupPart{0, number * Product::kRows, uint32_t(gemm.m)};
  const int rows = smaller(part.end_row - part.first_row, Product::kRows);

  Product sums(product.weights, part.group, strip, gemm.k);
  sums.start();
  sums.multiply([&](int i) -> const T* {
    const int64_t row = i < rows ? product.job.picker.row_at(part.first_row + i) : -1;
    return row < 0 ? nullptr : gemm.matrix[kA].at<T>(row, 0);
  });

  const Matrix bias = gemm.operand<T>(kBias, part.group, 0);
  const int place = threadIdx.x % kColumns, column = strip.first[0] + place;
  for (int i = threadIdx.x / kColumns; i < rows && column < gemm.n; i += blockDim.x / kColumns) {
    const int64_t row = part.first_row + i;
    float sum[] = {Product::sum(i, place)};
    apply_epilogue(sum, gemm.matrix[kBias].data, [&](int) {
      return *bias.at<T>(row, column);
    }).template store<T>(0, gemm.matrix[kC], gemm.has_accumulator_result(), row, column);
  }
#endif
}

template <class T, int RowTiles>
void launch_packed(PackedProduct product, const Chip& chip, Stream stream) {
  const GemmLaunch& gemm = product.job.gemm;
  sm80::with_codec<T>(product.weights.packed, [&](auto codec) {
    using Step = sm80::PackedStep<T, decltype(codec), RowTiles>;
    using Product = sm80::StripProduct<T, Step>;
    const int64_t parts =
        product.table.starts ? product.table.max_parts : ceil_div(gemm.m, Product::kRows);
    product.strips = FastDivider::of(ceil_div(gemm.n, 2 * Step::kSide));
    const int64_t blocks = parts * product.strips.divisor;
    launch_pdl(packed_kernel<T, Step>, blocks, sm80::skinny_threads<Step>(blocks, gemm.k, chip),
               stream, product);
  });
}

}  // namespace

void multiply_packed(const GroupedGemm& job, const GroupTable& table, const PackedMatrices& weights,
                     int row_tiles, const Chip& chip, Stream stream) {
  with_type<Float16, BFloat16>(job.gemm.dtypes[kA], [&](auto value) {
    using T = decltype(value);
    (row_tiles == 1 ? launch_packed<T, 1>
     : row_tiles == 2
         ? launch_packed<T, 2>
         : launch_packed<T, kMaxRowTiles>)({job, table, sm80::PackedWeights::of(weights)}, chip,
                                           stream);
  });
}

}  // namespace gpuops::kernels
