#include "ops/loss/head.h"

#include <ATen/ops/mm.h>

#include "ops/diagnostics.h"
#include "ops/gemm/multiplier.h"

namespace gpuops {
namespace {

// Each chunk passes over all of the weight's gradient, which its tokens must repay. A slab of that
// gradient is added while it is still in the cache.
struct LossSizes {
  int64_t chunk_bytes, least_tokens, most_tokens, token_unit, slab_values;
};
constexpr LossSizes kCpuLossSizes{64 << 20, 512, 2048, 8, 1 << 20},
    kGpuLossSizes{1 << 30, 2048, 8192, 256, 16 << 20};

const LossSizes& sizes_for(Input weight) { return weight.is_cpu() ? kCpuLossSizes : kGpuLossSizes; }

// Rows of logits start on a cache line, so that any vocabulary gets the aligned products.
constexpr int64_t kLogitAlignment = 64;
constexpr int64_t kHalvesPerTotal = sizeof(LogitTotals) / 2;

}  // namespace

Head::Head(const Call& call, Input x, Input weight, Input bias)
    : call_(call),
      multiplier_(chosen_multiplier(call)),
      weight_(weight),
      bias_(bias),
      tokens_(x.size(0)),
      pitch_(round_up(larger(weight.size(0), 1), kLogitAlignment)),
      totals_width_(
          round_up(ceil_div(pitch_, kLogitsPerTotal) * kHalvesPerTotal, kLogitAlignment)) {
  const LossSizes& sizes = sizes_for(weight);
  chunk_tokens_ = std::clamp(sizes.chunk_bytes / pitch_ / x.element_size(), sizes.least_tokens,
                             sizes.most_tokens);
  const Gemm logits{dtypes_of(x, x), smaller(tokens_, chunk_tokens_), weight.size(0),
                    weight.size(1)};
  is_fused_ = call.kernels().takes_head(logits, multiplier_, x.device());
}

bool Head::may_keep(bool has_weight_gradient) const {
  return is_fused_ && tokens_ <= chunk_tokens_ + has_weight_gradient * 2 * weight_.size(1);
}

Gemm Head::describe(Input a, Input b, Input bias, Input c) const {
  const auto matrix = [](Input each) {
    return Matrix{readable(each), each.stride(0), each.stride(1)};
  };
  Gemm gemm{dtypes_of(a, c),
            a.size(0),
            b.size(1),
            a.size(1),
            matrix(a),
            matrix(b),
            bias.defined() ? Matrix{readable(bias), 0, bias.stride(0)} : Matrix{},
            {writable(c), c.stride(0), 1},
            {},
            multiplier_ == Multiplier::kInvariant};
  simplify(gemm);
  return gemm;
}

// c = a b + bias, where c has the operands' dtype, or without a bias their accumulator's.
void Head::multiply(Input a, Input b, Input bias, at::Tensor c) const {
  if (c.numel() == 0) return;
  const bool is_rounded = c.dtype() == a.dtype();
  if (!is_rounded && !c.is_cpu() && c.stride(0) % 2 != 0) {
    // A GPU writes an unrounded result in pairs.
    const at::Tensor padded =
        c.new_empty({c.size(0), partial_pitch(c.size(1))}).narrow(1, 0, c.size(1));
    multiply(a, b, bias, padded), c.copy_(padded);
    return;
  }
  const Gemm gemm = describe(a, b, bias, c);
  // Only on CUDA can ATen leave a product unrounded.
  const bool suits_aten = is_rounded || c.is_cuda() || multiplier_ == Multiplier::kTorch;
  if (is_fused_ || !suits_aten ||
      route_of(call_, multiplier_, gemm, {}, c.device()) != Route::kAten)
    return call_.kernels().run(gemm, c.device());
  note_kernel("aten");
  if (is_rounded) return multiply_matrices_with_aten(a, b, bias, c);
  c.is_cuda() ? at::mm_out(c, a, b, at::kFloat) : at::mm_out(c, a.to(at::kFloat), b.to(at::kFloat));
}

// sums += a b, or sums = a b at first.
void Head::accumulate(Input a, Input b, Input sums, bool is_first, int64_t slab_values) const {
  if (is_first) return multiply(a, b, {}, sums);
  const int64_t most = round_up(ceil_div(slab_values, larger(sums.size(1), 1)), 256);
  const at::Tensor slab = temporary(call_, {smaller(most, sums.size(0)), sums.size(1)},
                                    sums.scalar_type(), sums.device());
  for (int64_t first = 0; first < sums.size(0); first += most) {
    const int64_t rows = smaller(most, sums.size(0) - first);
    multiply(a.narrow(0, first, rows), b, {}, slab.narrow(0, 0, rows));
    sums.narrow(0, first, rows).add_(slab.narrow(0, 0, rows));
  }
}

void Head::run(const TokenLosses& losses, const HeadTokens& tokens, HeadGradients& found,
               Input kept) const {
  const LossSizes& sizes = sizes_for(weight_);
  const at::Device device = weight_.device();
  const int64_t count = tokens.x.size(0), classes = weight_.size(0);
  const at::Tensor* const operands[] = {&tokens.x, &weight_, &bias_};
  for (int i = 0; i < 3; ++i) {
    if (found.wants(i)) found.of[i] = temporary(call_, operands[i]->sizes(), found.dtype, device);
    if (found.wants(i) && count == 0) found.of[i].zero_();
  }
  if (count == 0) return;

  const bool has_logits = kept.defined() && found.wanted;
  const bool stores_logits = !is_fused_ || kept.defined() || found.wanted;
  const int64_t even = round_up(ceil_div(count, ceil_div(count, chunk_tokens_)), sizes.token_unit);
  const int64_t chunk = kept.defined() ? count : smaller(even, count);
  const int64_t totals_at = stores_logits ? pitch_ : 0;
  const at::Tensor room = kept.defined()
                              ? kept
                              : temporary(call_, {chunk, totals_at + is_fused_ * totals_width_},
                                          weight_.scalar_type(), device);
  for (int64_t first = 0; first < count; first += chunk) {
    const auto own = [&](Input each) {
      return each.defined() ? each.slice(0, first, first + chunk) : each;
    };
    const at::Tensor rows = own(tokens.x),
                     logits = room.narrow(0, 0, rows.size(0)).slice(1, 0, classes);
    CrossEntropyJob loss =
        losses.describe(logits, own(tokens.targets), own(tokens.losses),
                        found.wanted ? logits : at::Tensor(), own(tokens.weights));
    loss.classes = classes;
    const LiveTokens live{tokens.live.const_data_ptr<int32_t>(), int32_t(first)};
    const auto run_fused = [&](HeadProduct::Kind kind, Gemm gemm) {
      if (!stores_logits) gemm.c = {};
      call_.kernels().run_fused(HeadProduct{kind, launch_of(gemm), live, loss}, device);
    };
    if (is_fused_ || has_logits) {
      loss.totals = reinterpret_cast<LogitTotals*>(writable(room)) + totals_at / kHalvesPerTotal;
      loss.totals_pitch = room.size(1) / kHalvesPerTotal;
      loss.parts = has_logits ? 1 : ceil_div(classes, kLogitsPerTotal);
      if (is_fused_ && !found.wants(2)) loss.live = live;
    }
    if (!has_logits) {
      is_fused_ ? run_fused(HeadProduct::kLogits, describe(rows, weight_.t(), bias_, logits))
                : multiply(rows, weight_.t(), bias_, logits);
    }
    call_.kernels().run(loss, device);
    if (found.wants(0)) {
      is_fused_
          ? run_fused(HeadProduct::kRowGradient, describe(logits, weight_, {}, own(found.of[0])))
          : multiply(logits, weight_, {}, own(found.of[0]));
    }
    if (found.wants(1)) {
      is_fused_
          ? run_fused(HeadProduct::kWeightGradient, describe(logits.t(), rows, {}, found.of[1]))
          : accumulate(logits.t(), rows, found.of[1], first == 0, sizes.slab_values);
    }
    if (found.wants(2))
      accumulate(rows.new_ones({1, rows.size(0)}), logits, found.of[2].unsqueeze(0), first == 0, 1);
  }
}

}  // namespace gpuops
