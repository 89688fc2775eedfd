#include "plan/loss/head_product.h"

#include "plan/gemm/sm90_timing.h"

namespace gpuops {

bool suits_head_products(const GemmLaunch& logits, Multiplier multiplier, const Chip& chip) {
  // The weight's gradient is never split, so its tiles must fill the chip.
  const bool beats_library =
      chip.is_measured && logits.n * logits.k >= int64_t{chip.sm_count} * 128 * kLogitsPerTotal;
  return chip.family == GemmFamily::kSm90 && is_half(logits.dtypes[kA]) && logits.m > 0 &&
         logits.n >= kLogitsPerTotal && logits.k % kPaddedRowUnit == 0 &&
         suits_tensor_cores(logits) &&
         choose_route(multiplier, {true, beats_library}) != Route::kAten;
}

Sm90Plan plan_head_product(const HeadProduct& product, const Chip& chip) {
  // A vocabulary is so long a K that partial sums cost only their memory.
  constexpr int64_t kMaxPartialBytes = 48 << 20, kMinSplitK = 4096, kMaxSplits = 16;
  constexpr int64_t kMaxTallBandK = 2048;
  const GemmLaunch& gemm = product.gemm;
  const int narrowest =
      product.kind == HeadProduct::kLogits ? kLogitsPerTotal : kLogitsPerTotal / 2;
  const int64_t most_splits =
      product.kind == HeadProduct::kRowGradient
          ? std::min({kMaxPartialBytes / partial_bytes(gemm, 1), gemm.k / kMinSplitK, kMaxSplits})
          : 1;
  const Sm90Timing timing(gemm, {}, chip);
  std::optional<Sm90Plan> best;
  for (int width = kLogitsPerTotal; width >= narrowest; width -= width_unit(false)) {
    Chip forced = chip;
    forced.forced = {
        GemmKernel::kTensorCores,
        {kWideTile, 1, width, false, gemm.m > kSm90Tiles[kWideTile].shape.rows ? 2 : 1}};
    Sm90Plan plan = *plan_sm90(gemm, {}, forced);
    do {
      plan.blocks =
          smaller(plan.tiles_m * plan.tiles_n * plan.splits, blocks_in_wave(plan.cluster(), chip));
      plan.time = timing.of(plan);
      if (!best || plan.time < best->time) best = plan;
    } while (++plan.splits <= most_splits);
  }
  // The weight is read again for each band of tokens, so those are as tall as L2 allows.
  if (product.kind == HeadProduct::kLogits && gemm.k <= kMaxTallBandK) best->swizzle *= 2;
  return *best;
}

}  // namespace gpuops
