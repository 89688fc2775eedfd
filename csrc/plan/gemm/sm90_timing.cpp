#include "plan/gemm/sm90_timing.h"

#include <cmath>

#include "plan/gemm/simt.h"

namespace gpuops {
namespace {

// Several limits together: the largest, and somewhat more when others are close to it.
double soft_maximum(std::initializer_list<double> limits) {
  double sum = 0;
  for (const double limit : limits) sum += limit * limit * limit * limit;
  return std::sqrt(std::sqrt(sum));
}

// What divides the address and every stride of an operand, in bytes. 1 if no side is contiguous.
uint64_t alignment_of(const GemmLaunch& gemm, GemmOperand which) {
  const Matrix& matrix = gemm.matrix[which];
  if (matrix.row_stride != 1 && matrix.column_stride != 1) return 1;
  const uint64_t pitch = matrix.column_stride == 1 ? matrix.row_stride : matrix.column_stride;
  const uint64_t strides = pitch | gemm.batch_stride[0][which] | gemm.batch_stride[1][which];
  const uint64_t bits = address_of(matrix.data) | strides * bytes_of(gemm.dtypes[which]) | 128;
  return bits & (0 - bits);
}

// An operand that TMA cannot read is copied to aligned rows first.
bool straddles_lines(const GemmLaunch& gemm, GemmOperand which) {
  const uint64_t alignment = alignment_of(gemm, which);
  return is_half(gemm.dtypes[kA]) && alignment >= kWidestWord && alignment < 128;
}

double values_in(const GemmLaunch& gemm, GemmOperand which) {
  double values =
      which == kA ? double(gemm.m) * gemm.k : double(gemm.n) * (which == kB ? gemm.k : gemm.m);
  for (size_t axis = 0; axis < kBatchAxes; ++axis) {
    if (gemm.batch_stride[axis][which] != 0) values *= gemm.batch_size[axis];
  }
  return values;
}

double products_in(const GemmLaunch& gemm) {
  return double(gemm.m) * gemm.n * gemm.k * gemm.batch();
}

// float32 takes five launches, and first reads 4 bytes and writes 6 for every value.
double with_bf16x3_split(const GemmLaunch& gemm, double multiplying, const Sm90Costs& costs) {
  constexpr double kExtraLaunches = 12;
  return multiplying + kExtraLaunches +
         10 * costs.per_memory_byte * (values_in(gemm, kA) + values_in(gemm, kB));
}

bool beats_cublas_in_float32(const GemmLaunch& gemm, double ours) {
  constexpr double kHostTime = 40, kCublasProductsPerMicrosecond = 26e6;
  return std::max(ours, kHostTime) < products_in(gemm) / kCublasProductsPerMicrosecond;
}

// Under 16 bytes of alignment, cuBLAS falls back to kernels for older chips.
bool beats_cublas_when_misaligned(const GemmLaunch& gemm, uint64_t alignment, double ours,
                                  const Sm90Costs& costs) {
  constexpr double kCopyLaunch = 2.5, kHostTime = 11, kHostTimePerCopy = 6, kCublasLaunch = 4;
  const double products_per_microsecond = alignment == 8 ? 200e6 : alignment == 4 ? 150e6 : 80e6;
  double host = kHostTime;
  for (const GemmOperand which : {kA, kB}) {
    if (alignment_of(gemm, which) >= kWidestWord) continue;
    ours += kCopyLaunch + 5 * costs.per_memory_byte * values_in(gemm, which);
    host += kHostTimePerCopy;
  }
  // With nothing to copy, only the result is misaligned, and that costs us little.
  return host == kHostTime ||
         std::max(ours, host) < kCublasLaunch + products_in(gemm) / products_per_microsecond;
}

// Whether wide tiles fill their waves. Then we are level with cuBLAS. At 0.85 to 0.9 full we
// average 4% behind, and with square tiles a fifth, however full they are.
bool fills_wide_tiles(const GemmLaunch& gemm, const Sm90Plan& plan, const Chip& chip) {
  constexpr double kWellFilled = 0.95;
  const TileShape tile = kTileShapes[plan.shape];
  const double room = round_up(count_tiles(gemm, tile, plan.cluster) * plan.splits, chip.sm_count);
  return tile.columns > tile.rows &&
         values_in(gemm, kC) * plan.splits > kWellFilled * room * tile.rows * tile.columns;
}

// cuBLAS has many more tile shapes and clusters, which win where tiles fit the chip badly.
bool beats_cublas_when_aligned(const GemmLaunch& gemm, uint64_t alignment, double ours,
                               bool fills_tiles) {
  // Up to here we are ahead on the device, and then, for a while, level and ahead on the host.
  constexpr double kShortCall = 6, kHostBoundCall = 12;
  constexpr double kWellFittedProductsPerMicrosecond = 310e6;
  if (ours < kShortCall) return true;
  const bool fits_well =
      fills_tiles && products_in(gemm) > kWellFittedProductsPerMicrosecond * ours;
  return alignment >= 128 && (ours < kHostBoundCall || gemm.m <= 64 || fits_well);
}

// On small products, cuBLAS is quick while K is short, but spreads a longer K over too few blocks.
bool simt_beats_cublas(const GemmLaunch& gemm, bool allows_tf32, double ours, const Chip& chip) {
  constexpr double kMaxFitted = 40;
  return ours < std::min(least_cublas_time(gemm, allows_tf32, chip), kMaxFitted);
}

}  // namespace

double least_cublas_time(const GemmLaunch& gemm, bool allows_tf32, const Chip& chip) {
  constexpr int64_t kLongK = 256;  // from here on, it may split K
  const CublasCosts& costs = chip.tuning->cublas;
  const double time = costs.launch + costs.per_k * std::min(gemm.k, kLongK);
  if (gemm.dtypes[kA] != DType::kFloat32 || allows_tf32) return time;
  return time + costs.per_float_product * products_in(gemm) +
         costs.per_float_value * (values_in(gemm, kA) + values_in(gemm, kB) + values_in(gemm, kC));
}

double estimate_time(const GemmLaunch& gemm, const Sm90Plan& plan, const Chip& chip) {
  const Sm90Costs& costs = chip.tuning->sm90;
  const int rows = kTileShapes[plan.shape].rows, columns = kTileShapes[plan.shape].columns;
  const bool is_float = gemm.dtypes[kA] == DType::kFloat32;
  const double parts = is_float ? kBf16x3Parts : 1, products = is_float ? 6 : 1;
  const int64_t tiles_m = round_up(ceil_div(gemm.m, rows), plan.cluster),
                tiles_n = ceil_div(gemm.n, columns);
  const int64_t work = tiles_m * tiles_n * gemm.batch() * plan.splits;
  const double waves = ceil_div(work, chip.sm_count);
  const double steps = ceil_div(ceil_div(gemm.k, kBlockK), plan.splits);

  const double a_lines = double(gemm.m) / tiles_m, b_lines = double(gemm.n) / tiles_n;
  const auto weight = [&](GemmOperand which) {
    return straddles_lines(gemm, which) ? costs.straddling_line : 1;
  };
  const double lines = parts * (a_lines * weight(kA) +
                                b_lines * weight(kB) * (plan.cluster > 1 ? costs.shared_line : 1));
  const double step = soft_maximum({products * rows * columns * costs.step_per_sum,
                                    costs.shortest_step / ceil_div(plan.blocks, chip.sm_count),
                                    lines * costs.step_per_line,
                                    lines * work / waves * costs.step_per_cached_line});
  const double store =
      a_lines * b_lines * costs.per_stored_sum * (gemm.n % 64 ? costs.straddling_store : 1);
  const double computing = waves * (steps * step + costs.per_tile + store);

  const double results = values_in(gemm, kC);
  const double bytes =
      2 * parts * (values_in(gemm, kA) + values_in(gemm, kB)) +
      bytes_of(gemm.dtypes[kC]) * results * (rows > 64 ? costs.tall_tile_writes : 1);
  const double launch = costs.launch + costs.launch_per_line * (rows + columns) +
                        (plan.cluster > 1) * costs.cluster_launch +
                        (2 * work > chip.sm_count) * costs.crowded_launch +
                        (columns < 64) * costs.narrow_tile_launch;
  return launch +
         soft_maximum({computing, bytes * costs.per_memory_byte *
                                      (plan.blocks > chip.sm_count ? costs.paired_streams : 1)}) +
         (plan.splits > 1 ? costs.split_launch + 4 * plan.splits * results * costs.per_partial_byte
                          : 0);
}

Routing choose_route(const GemmLaunch& gemm, bool allows_tf32, const Chip& chip) {
  if (gemm.dtypes[kA] == DType::kFloat64) return {Route::kSimt, false};
  if (suits_gemv(for_gemv(gemm))) return {Route::kGemv, true};
  const bool is_float = gemm.dtypes[kA] == DType::kFloat32;
  const uint64_t factor_alignment = std::min(alignment_of(gemm, kA), alignment_of(gemm, kB));
  const double simt = plan_simt(gemm, chip).time;
  // Tensor cores are quicker for any operands that they can read in place.
  if ((is_float || factor_alignment < kWidestWord) &&
      simt_beats_cublas(gemm, allows_tf32, simt, chip)) {
    return {Route::kSimt, true};
  }
  if (!suits_tensor_cores(gemm)) return {Route::kSimt, false};

  const Sm90Plan plan = plan_sm90(gemm, gemm.matrix[kB].row_stride == 1, chip);
  const double ours = estimate_time(gemm, plan, chip);
  if (is_float) {
    const double whole = with_bf16x3_split(gemm, ours, chip.tuning->sm90);
    if (simt < whole) return {Route::kSimt, false};
    return {Route::kTensorCores, !allows_tf32 && beats_cublas_in_float32(gemm, whole)};
  }
  const uint64_t alignment = std::min(factor_alignment, alignment_of(gemm, kC));
  return {Route::kTensorCores,
          alignment < kWidestWord
              ? beats_cublas_when_misaligned(gemm, alignment, ours, chip.tuning->sm90)
              : beats_cublas_when_aligned(gemm, factor_alignment, ours,
                                          fills_wide_tiles(gemm, plan, chip))};
}

}  // namespace gpuops
