// The last product with its loss, a chunk of tokens at a time. A chunk's logits are turned into
// their own gradient, which two more products take at once. So there are three, as in eager mode.
#include <ATen/ops/mm.h>

#include <cmath>

#include "ops/diagnostics.h"
#include "ops/gemm/multiplier.h"
#include "ops/loss/token_losses.h"
#include "ops/operators.h"
#include "ops/reduce/segments.h"

namespace gpuops {
namespace {

// Each chunk passes over all of the weight's gradient, which its tokens must repay. A slab of that
// gradient is added while it is still in the cache.
struct LossSizes {
  int64_t chunk_bytes, least_tokens, most_tokens, slab_values;
};
constexpr LossSizes kCpuLossSizes{64 << 20, 512, 2048, 1 << 20},
    kGpuLossSizes{1200 << 20, 2048, 8192, 16 << 20};

// Rows of logits start on a cache line, so that any vocabulary gets the aligned products.
constexpr int64_t kLogitAlignment = 64;
// float16 gradients of the logits are scaled up to so many bits, or most would round to zero.
constexpr int kFloat16GradientBits = 14;

class LossProducts {
 public:
  explicit LossProducts(const Call& call) : call_(call), multiplier_(chosen_multiplier(call)) {}

  // c = a b + bias, where c has the operands' dtype, or without a bias their accumulator's.
  void multiply(Input a, Input b, Input bias, at::Tensor c) const {
    if (c.numel() == 0) return;
    const auto matrix = [](Input each) {
      return Matrix{readable(each), each.stride(0), each.stride(1)};
    };
    Gemm gemm{dtypes_of(a, c),
              c.size(0),
              c.size(1),
              a.size(1),
              matrix(a),
              matrix(b),
              bias.defined() ? Matrix{readable(bias), 0, bias.stride(0)} : Matrix{},
              {writable(c), c.stride(0), 1},
              {},
              multiplier_ == Multiplier::kInvariant};
    simplify(gemm);
    // Only on CUDA can ATen leave a product unrounded.
    const bool is_rounded = c.dtype() == a.dtype();
    const bool suits_aten = is_rounded || c.is_cuda() || multiplier_ == Multiplier::kTorch;
    if (!suits_aten || route_of(call_, multiplier_, gemm, {}, c.device()) != Route::kAten)
      return call_.kernels().run(gemm, c.device());
    note_kernel("aten");
    if (is_rounded) return multiply_matrices_with_aten(a, b, bias, c);
    c.is_cuda() ? at::mm_out(c, a, b, at::kFloat)
                : at::mm_out(c, a.to(at::kFloat), b.to(at::kFloat));
  }

  // sums += a b, or sums = a b at first.
  void accumulate(Input a, Input b, Input sums, bool is_first, int64_t slab_values) const {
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

 private:
  const Call& call_;
  const Multiplier multiplier_;
};

LossOptions check_loss_options(const Call& call, int64_t ignore_index, double smoothing,
                               double scale, std::optional<double> softcap) {
  TORCH_CHECK(smoothing >= 0 && smoothing <= 1, call, "label_smoothing must be from 0 to 1, not ",
              smoothing);
  TORCH_CHECK(std::isfinite(scale), call, "logit_scale must be finite, not ", scale);
  TORCH_CHECK(!softcap || (*softcap > 0 && std::isfinite(*softcap)), call,
              "softcap must be None, or finite and above 0, not ", *softcap);
  return {ignore_index, smoothing, scale, softcap.value_or(0)};
}

void check_head(const Call& call, Input x, Input weight, Input bias) {
  check_factor(call, "x", x, x);
  check_factor(call, "weight", weight, x);
  if (bias.defined()) check_factor(call, "bias", bias, x);
  const auto mismatch = [&] {
    return c10::str(call, "x must be [..., H] and weight [V, H], but they have shapes ",
                    x.sym_sizes(), " and ", weight.sym_sizes());
  };
  TORCH_CHECK(x.dim() > 0 && weight.dim() == 2, mismatch());
  TORCH_SYM_CHECK(x.sym_size(-1).sym_eq(weight.sym_size(1)), mismatch());
  if (bias.defined()) check_shape(call, "bias", bias, {weight.sym_size(0)}, "[V]");
}

// An absent one is not wanted.
struct HeadGradients {
  at::Tensor of[3];

  const at::Tensor& x() const { return of[0]; }
  const at::Tensor& weight() const { return of[1]; }
  const at::Tensor& bias() const { return of[2]; }
};

// For tokens that are the rows of x. `weights` is absent if no gradient is wanted.
void run_chunks(const Call& call, const TokenLosses& tokens, Input x, Input weight, Input bias,
                Input targets, Input losses, Input weights, const HeadGradients& found) {
  const LossProducts products(call);
  const LossSizes sizes = x.is_cpu() ? kCpuLossSizes : kGpuLossSizes;
  const int64_t count = x.size(0), classes = weight.size(0),
                pitch = round_up(larger(classes, 1), kLogitAlignment);
  const int64_t most = std::clamp(sizes.chunk_bytes / pitch / x.element_size(), sizes.least_tokens,
                                  sizes.most_tokens);
  const int64_t chunk = smaller(round_up(ceil_div(count, ceil_div(count, most)), 8), count);
  const at::Tensor room = temporary(call, {chunk, pitch}, x.scalar_type(), x.device());
  for (int64_t first = 0; first < count; first += chunk) {
    const auto own = [&](Input each) {
      return each.defined() ? each.slice(0, first, first + chunk) : each;
    };
    const at::Tensor rows = own(x), logits = room.narrow(0, 0, rows.size(0)).narrow(1, 0, classes);
    products.multiply(rows, weight.t(), bias, logits);
    tokens.run(logits, own(targets), own(losses), weights.defined() ? logits : weights,
               own(weights));
    if (found.x().defined()) products.multiply(logits, weight, {}, own(found.x()));
    if (found.weight().defined())
      products.accumulate(logits.t(), rows, found.weight(), first == 0, sizes.slab_values);
    if (found.bias().defined())
      products.accumulate(rows.new_ones({1, rows.size(0)}), logits, found.bias().unsqueeze(0),
                          first == 0, 1);
  }
}

// A CPU leaves the ignored tokens out. A GPU could not without waiting, so it clears their rows,
// which may hold NaN.
void run_tokens(const Call& call, const TokenLosses& tokens, Input x, Input weight, Input bias,
                Input weights, HeadGradients found) {
  const at::Tensor kept =
      x.is_cpu() ? tokens.is_ignored.logical_not().nonzero().squeeze(1) : tokens.targets;
  if (kept.size(0) == x.size(0) && x.size(0) > 0) {
    const bool clears = !x.is_cpu() && found.weight().defined();
    return run_chunks(call, tokens, clears ? x.masked_fill(tokens.is_ignored.unsqueeze(1), 0) : x,
                      weight, bias, tokens.targets, tokens.losses, weights, found);
  }
  tokens.losses.zero_();
  for (int i = 0; i < (kept.size(0) ? 1 : 3); ++i) {
    if (found.of[i].defined()) found.of[i].zero_();
  }
  if (kept.size(0) == 0) return;
  const auto picked = [&](Input each) {
    return each.defined() ? each.index_select(0, kept) : each;
  };
  const at::Tensor losses = picked(tokens.losses),
                   whole = std::exchange(found.of[0], picked(found.x()));
  run_chunks(call, tokens, picked(x), weight, bias, picked(tokens.targets), losses, picked(weights),
             found);
  tokens.losses.index_copy_(0, kept, losses);
  if (whole.defined()) whole.index_copy_(0, kept, found.x());
}

}  // namespace

std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor> LinearCrossEntropyGradients::run(
    const Call& own, Input x, Input weight, Input target, OptionalInput maybe_bias, Text reduction,
    int64_t ignore_index, double smoothing, double scale, std::optional<double> softcap,
    OptionalInput gradient, int64_t wanted) {
  const Call call{kNameOf<LinearCrossEntropy>, own.backend};
  const at::Tensor bias = or_absent(maybe_bias);
  check_head(call, x, weight, bias);
  chosen_multiplier(call);
  const TokenLosses tokens(call, x, target, weight.sym_size(0), reduction,
                           check_loss_options(call, ignore_index, smoothing, scale, softcap));
  tokens.check_gradient(or_absent(gradient));
  at::Tensor results[3];
  HeadGradients found;
  const at::Tensor* const operands[] = {&x, &weight, &bias};
  for (int i = 0; i < 3; ++i) {
    const bool is_wanted = (wanted >> i & 1) && operands[i]->defined();
    results[i] = call.result(is_wanted ? Shape(operands[i]->sym_sizes()) : Shape{0},
                             accumulator_dtype(x), x.device());
    if (is_wanted) found.of[i] = results[i];
  }
  if (!call.has_data()) return {tokens.result, results[0], results[1], results[2]};

  const int64_t shape[] = {tokens.targets.size(0), x.size(-1)};
  if (found.x().defined()) found.of[0] = found.x().view(shape);
  at::Tensor weights, unit;
  if (wanted) weights = tokens.weights(or_absent(gradient)).mul_(scale);
  if (wanted && x.dtype() == at::kHalf && shape[0] > 0) {
    // A power of two, so that nothing is rounded twice.
    unit = weights.abs().amax().log2_().ceil_().sub_(kFloat16GradientBits).clamp_min_(-126).exp2_();
    weights.div_(unit);
  }
  run_tokens(call, tokens, x.reshape(shape), weight, bias, weights, found);
  for (int i = 0; i < 3 && unit.defined(); ++i) results[i].mul_(unit);
  return {tokens.reduce(), results[0], results[1], results[2]};
}

at::Tensor LinearCrossEntropy::run(const Call& call, Input x, Input weight, Input target,
                                   OptionalInput bias, Text reduction, int64_t ignore_index,
                                   double smoothing, double scale, std::optional<double> softcap) {
  return std::get<0>(LinearCrossEntropyGradients::run(
      call, x, weight, target, bias, reduction, ignore_index, smoothing, scale, softcap, {}, 0));
}

}  // namespace gpuops
