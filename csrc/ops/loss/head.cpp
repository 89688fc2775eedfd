#include "ops/loss/head.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/searchsorted.h>

#include "ops/diagnostics.h"
#include "ops/gemm/multiplier.h"
#include "ops/operators.h"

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

// HeadProduct's class_ends and class_terms.
TensorPair terms_by_class(const Call& call, const HeadTokens& tokens, Input factors,
                          int64_t classes) {
  const auto [order, ends] = SortIndex::run(call, tokens.targets.to(at::kInt), classes, "pad");
  // Each place is a group, which is empty unless a class ends there.
  const at::Tensor places = at::arange(1, order.size(0) + 1, order.options());
  const at::Tensor ended = at::searchsorted(ends, places, /*out_int32=*/true, /*right=*/true);
  const at::Tensor groups = Gather::run(call, ends, ended.sub_(1), 0, 0, "pad");
  const at::Tensor weights = Gather::run(call, factors, order, 0, 0, "pad");
  return {ends, GatherReduce::run(call, tokens.x.to(at::kFloat), groups, order, weights, "sum",
                                  "pad", true)};
}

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

void Head::run_chunk(const TokenLosses& losses, const HeadTokens& chunk, Input logits,
                     const HeadGradients& found, bool is_first) const {
  const at::Tensor gradient = found.wanted ? logits : at::Tensor();
  multiply(chunk.x, weight_.t(), bias_, logits);
  call_.kernels().run(losses.describe(logits, chunk.targets, chunk.losses, gradient, chunk.weights),
                      logits.device());
  if (found.wants(0)) multiply(logits, weight_, {}, found.of[0]);
  if (found.wants(1))
    accumulate(logits.t(), chunk.x, found.of[1], is_first, sizes_for(weight_).slab_values);
}

void Head::run_fused_chunk(const TokenLosses& losses, const HeadTokens& chunk, Input room,
                           HeadGradients& found, int64_t first, bool has_logits) const {
  const at::Device device = room.device();
  const int64_t count = chunk.x.size(0), classes = weight_.size(0),
                totals_at = room.size(1) - totals_width_;
  const at::Tensor logits = room.slice(1, 0, classes);
  HeadProduct product{};
  product.live = {chunk.live.const_data_ptr<int32_t>(), int32_t(first)};
  CrossEntropyJob& loss = product.loss = losses.describe(
      logits, chunk.targets, chunk.losses, found.wanted ? logits : at::Tensor(), chunk.weights);
  loss.classes = classes;
  loss.totals = reinterpret_cast<LogitTotals*>(writable(room)) + totals_at / kHalvesPerTotal;
  loss.totals_pitch = room.size(1) / kHalvesPerTotal;
  loss.parts = has_logits ? 1 : ceil_div(classes, kLogitsPerTotal);
  if (!found.wants(2)) loss.live = product.live;
  loss.has_exponentials =
      room.dtype() == at::kBFloat16 && !bias_.defined() && loss.smoothing == 0 && loss.softcap == 0;
  at::Tensor factors;
  if (loss.has_exponentials && totals_at > 0)
    loss.gradient = writable(room), loss.gradient_pitch = loss.pitch;
  if (loss.has_exponentials && found.wanted) {
    factors = temporary(call_, {2, count}, at::kFloat, device);
    loss.row_scales = factors.mutable_data_ptr<float>(),
    loss.target_factors = loss.row_scales + count;
  }
  const auto run = [&](HeadProduct::Kind kind, Input a, Input b, Input bias, Input c) {
    product.kind = kind, product.gemm = launch_of(describe(a, b, bias, c));
    if (totals_at == 0) product.gemm.matrix[kC] = {};
    call_.kernels().run_fused(product, device);
  };

  if (!has_logits) run(HeadProduct::kLogits, chunk.x, weight_.t(), bias_, logits);
  call_.kernels().run(loss, device);
  if (found.wants(0)) run(HeadProduct::kRowGradient, logits, weight_, {}, found.of[0]);
  if (!found.wants(1)) return;
  TensorPair terms;
  if (loss.has_exponentials) {
    terms = terms_by_class(call_, chunk, factors[1], classes);
    product.class_ends = std::get<0>(terms).const_data_ptr<int32_t>();
    product.class_terms = std::get<1>(terms).const_data_ptr<float>();
    chunk.x.mul_(factors[0].unsqueeze(1));
  }
  // No sooner, since this is when the most memory is in use.
  if (first == 0) found.of[1] = temporary(call_, weight_.sizes(), found.dtype, device);
  run(HeadProduct::kWeightGradient, logits.t(), chunk.x, {}, found.of[1]);
}

void Head::run(const TokenLosses& losses, const HeadTokens& tokens, HeadGradients& found,
               Input kept) const {
  const at::Device device = weight_.device();
  const int64_t count = tokens.x.size(0), classes = weight_.size(0);
  const bool has_logits = kept.defined() && found.wanted, is_fused = is_fused_ || has_logits;
  const at::Tensor* const operands[] = {&tokens.x, &weight_, &bias_};
  for (int i = 0; i < 3; ++i) {
    if (!found.wants(i) || (i == 1 && is_fused)) continue;
    found.of[i] = temporary(call_, operands[i]->sizes(), found.dtype, device);
    if (count == 0) found.of[i].zero_();
  }
  if (count == 0) return;

  const int64_t even =
      round_up(ceil_div(count, ceil_div(count, chunk_tokens_)), sizes_for(weight_).token_unit);
  const int64_t most = kept.defined() ? count : smaller(even, count);
  const int64_t width = (is_fused && !found.wanted ? 0 : pitch_) + is_fused * totals_width_;
  const at::Tensor room =
      kept.defined() ? kept : temporary(call_, {most, width}, weight_.scalar_type(), device);
  for (int64_t first = 0; first < count; first += most) {
    const auto own = [&](Input each) {
      return each.defined() ? each.slice(0, first, first + most) : each;
    };
    const HeadTokens chunk{own(tokens.x), own(tokens.targets), own(tokens.losses),
                           own(tokens.weights), tokens.live};
    HeadGradients into{found.wanted, found.dtype, {own(found.of[0]), found.of[1]}};
    const at::Tensor rows = room.narrow(0, 0, chunk.x.size(0)), logits = rows.slice(1, 0, classes);
    is_fused ? run_fused_chunk(losses, chunk, rows, into, first, has_logits)
             : run_chunk(losses, chunk, logits, into, first == 0);
    found.of[1] = into.of[1];
    if (found.wants(2))
      accumulate(rows.new_ones({1, rows.size(0)}), logits, found.of[2].unsqueeze(0), first == 0, 1);
  }
}

}  // namespace gpuops
