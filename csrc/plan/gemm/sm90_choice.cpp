#include "plan/gemm/sm90_choice.h"

#include <cmath>

#include "plan/gemm/simt.h"
#include "plan/gemm/sm90_timing.h"

namespace gpuops {
namespace {

// A few rows, with both operands K-major and aligned.
bool suits_gemv(const GemmLaunch& gemm) {
  // A lane should have at least one vector to load.
  constexpr int64_t kMinGemvBytes = 32 * kWidestWord;
  // Past this many products, tensor cores are quicker for half types. They are so sooner with over
  // four rows, or a short K.
  constexpr int64_t kMaxHalfProducts = 16 << 20;
  // A block that loads less than this spends most of its time starting, which adds up over many.
  constexpr int64_t kShortKBytes = 2048, kMaxShortKColumns = 4096;
  const int64_t k_bytes = gemm.k * bytes_of(gemm.dtypes[kA]);
  if (k_bytes < kShortKBytes && gemm.n * gemm.batch() > kMaxShortKColumns) return false;
  return !gemm.is_invariant && gemm.m <= kMaxGemvRows && gemm.k < kInt32Bound &&
         k_bytes >= kMinGemvBytes && k_bytes % kWidestWord == 0 &&
         gemm.n * gemm.batch() < kInt32Bound &&
         gemm.k <= 1024 * gemm.n * gemm.batch() + (16 << 10) &&
         has_aligned_rows(gemm, kA, lines_of(gemm, kA)) &&
         has_aligned_rows(gemm, kB, lines_of(gemm, kB)) &&
         (!is_half(gemm.dtypes[kA]) || gemm.m == 1 ||
          gemm.m * gemm.n * gemm.k * gemm.batch() <=
              kMaxHalfProducts / (gemm.m > 4 ? 2 : 1) / (k_bytes < kShortKBytes ? 4 : 1));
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

// Elsewhere we are level on average, but either side may be a tenth ahead on one shape.
bool beats_cublas_when_aligned(const GemmLaunch& gemm, uint64_t alignment, double ours) {
  // Up to here we are level on the device, and ahead on the host.
  constexpr double kShortCall = 6, kHostBoundCall = 12;
  return ours < kShortCall || (alignment >= 128 && (ours < kHostBoundCall || gemm.m <= 64));
}

// On small products, cuBLAS is quick while K is short, but spreads a longer K over too few blocks.
bool simt_beats_cublas(const GemmLaunch& gemm, bool allows_tf32, double ours, const Chip& chip) {
  constexpr double kMaxFitted = 40;
  return ours < std::min(least_cublas_time(gemm, allows_tf32, chip), kMaxFitted);
}

// Without its activation. The times are those of the chip that the tuning comes from.
Sm90Choice choose_for_product(const GemmLaunch& gemm, bool allows_tf32, const Chip& chip) {
  const GemmKernel forced = chip.forced.kernel;
  if (gemm.dtypes[kA] == DType::kFloat64) return {GemmKernel::kSimt};
  if (forced == GemmKernel::kSimt) return {forced, {false, true}};
  if (forced == GemmKernel::kGemv || forced == GemmKernel::kPlanned) {
    if (suits_gemv(for_gemv(gemm))) return {GemmKernel::kGemv, {false, true}};
  }
  const bool is_float = gemm.dtypes[kA] == DType::kFloat32;
  const bool may_choose = forced == GemmKernel::kPlanned && !gemm.is_invariant;
  const uint64_t factor_alignment = std::min(alignment_of(gemm, kA), alignment_of(gemm, kB));
  // Tensor cores are quicker for any operands that they can read in place.
  const double simt = may_choose && (is_float || factor_alignment < kWidestWord)
                          ? plan_simt(gemm, chip).time
                          : HUGE_VAL;
  if (simt_beats_cublas(gemm, allows_tf32, simt, chip)) return {GemmKernel::kSimt, {false, true}};
  if (!suits_tensor_cores(gemm)) return {GemmKernel::kSimt};

  const Sm90Plan plan = *plan_sm90(gemm, {}, chip);
  const uint64_t alignment = std::min(factor_alignment, alignment_of(gemm, kC));
  bool wins = forced == GemmKernel::kTensorCores;
  if (is_float) {
    const double whole = with_bf16x3_split(gemm, plan.time, chip.tuning->sm90);
    if (simt < whole) return {GemmKernel::kSimt};
    wins |= !allows_tf32 && beats_cublas_in_float32(gemm, whole);
  } else if (alignment < kWidestWord) {
    wins |= beats_cublas_when_misaligned(gemm, alignment, plan.time, chip.tuning->sm90);
  } else {
    wins |= beats_cublas_when_aligned(gemm, factor_alignment, plan.time);
  }
  return {GemmKernel::kTensorCores, {false, wins}, plan};
}

Sm90Choice fused_if_quicker(const GemmLaunch& gemm, Activation activation, const Sm90Choice& plain,
                            const Chip& chip) {
  // cuBLAS's product may take this share of our plain one's time, and leaves rounded sums.
  constexpr double kCublasShare = 0.95;
  const std::optional<Sm90Plan> fused = plan_sm90(gemm, activation, chip);
  const double unfused = plain.plan.time + activation_time(gemm, activation, sizeof(float), chip);
  if (!fused || (fused->time > unfused && chip.forced.kernel != GemmKernel::kTensorCores))
    return plain;
  const double library =
      kCublasShare * plain.plan.time + activation_time(gemm, activation, 2, chip);
  return {
      GemmKernel::kTensorCores, {true, plain.offer.beats_library || fused->time < library}, *fused};
}

}  // namespace

Sm90Choice choose_sm90_kernel(const GemmLaunch& gemm, const Fusion& fusion, bool allows_tf32,
                              const Chip& chip) {
  Sm90Choice choice = choose_for_product(gemm, allows_tf32, chip);
  if (!fusion.activation.is_none() && choice.kernel == GemmKernel::kTensorCores &&
      suits_fusion(gemm, fusion))
    choice = fused_if_quicker(gemm, fusion.activation, choice, chip);
  // GEMV is bound by memory, whatever the chip's tensor rate.
  choice.offer.beats_library &= chip.is_measured || choice.kernel == GemmKernel::kGemv;
  return choice;
}

}  // namespace gpuops
