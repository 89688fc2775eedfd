// moe's forward: sort, gather and multiply, activate, multiply, and combine.
#include "ops/index/indexing.h"
#include "ops/moe/layer.h"
#include "plan/index/sort.h"

namespace gpuops {
namespace {

class Forward {
 public:
  Forward(const ExpertLayer& layer, Input expert_ids, bool keeps)
      : layer_(layer), call_(layer.call), keeps_(keeps) {
    call_.check_operand("expert_ids", expert_ids, layer.x);
    check_index_dtype(call_, "expert_ids", expert_ids);
    check_shape(call_, "expert_ids", expert_ids, layer.expert_weights.sym_sizes(),
                "like expert_weights, [T, k]");
    multiplier_ = chosen_multiplier(call_);
    ids_ = call_.has_data() ? expert_ids.contiguous() : expert_ids;
  }

  MoeSaved run() {
    at::Tensor result = make(layer_.x.sym_sizes());
    if (!call_.has_data()) {
      if (keeps_) make_routes(), make_preactivation();
    } else if (!decode(result)) {
      if (!routes_.defined()) sort();
      layer_.combine(result, multiply_sorted(), route_data(routes_, kInverseOrder), true);
    }
    return {std::move(result), preactivation_, routes_, offsets_};
  }

 private:
  at::Tensor make(c10::SymIntArrayRef shape, std::optional<at::ScalarType> dtype = {}) const {
    return call_.result(shape, dtype.value_or(layer_.x.scalar_type()), layer_.x.device());
  }

  void make_routes() {
    routes_ = make({3, ids_.sym_numel()}, at::kInt);
    offsets_ = make({layer_.experts()}, at::kInt);
  }

  void make_preactivation() {
    preactivation_ = make({ids_.sym_numel(), layer_.preactivation_width()});
  }

  Indices ids() const {
    return Indexing{ids_, IndexMode::kPad, 0, 0}.indices(call_, layer_.up.matrices.size(0));
  }

  void sort() {
    make_routes();
    call_.kernels().run(SortJob{ids(), ids_.numel(), ids_.element_size(), writable(routes_),
                                writable(offsets_), false, route_data(routes_, kTokens),
                                route_data(routes_, kInverseOrder), larger(ids_.size(1), 1)},
                        ids_.device());
  }

  at::Tensor multiply_sorted() {
    const bool is_linear = layer_.activation.is_none();
    const SortedRows rows(call_, layer_.x, routes_, offsets_,
                          layer_.preactivation_width().expect_int());
    const auto [hidden, preactivation] =
        multiply_groups(call_, {rows.get(), layer_.up, layer_.up_bias, layer_.transposed},
                        layer_.activation, keeps_ && !is_linear);
    preactivation_ = is_linear ? hidden : preactivation;
    return std::get<0>(multiply_groups(
        call_, {{hidden, offsets_, {}, "pad"}, layer_.down, layer_.down_bias, layer_.transposed}));
  }

  DecodeProduct describe(const Matrix& rows, const Weight& factor, Input bias) const {
    const at::Tensor& weight = factor.matrices;
    const Matrix stored{readable(weight), weight.stride(1), weight.stride(2)};
    return {weight.size(layer_.transposed ? 1 : 2),
            weight.size(layer_.transposed ? 2 : 1),
            rows,
            layer_.transposed ? stored.transposed() : stored,
            bias.defined() ? Matrix{readable(bias), 0, bias.stride(1)} : Matrix{},
            weight.stride(0),
            bias.defined() ? bias.stride(0) : 0,
            1,
            {},
            nullptr,
            factor.is_packed() ? PackedFactor{factor.packed(), layer_.transposed} : PackedFactor{}};
  }

  // Returns false if the layer is not for the decoding kernels. A gradient changes only what is
  // kept, and so no bit of the result.
  bool decode(Input result) {
    const at::Tensor& x = layer_.x;
    const int64_t count = ids_.numel(), experts = layer_.up.matrices.size(0),
                  inner = layer_.inner_width().expect_int();
    // Only these get the same bits there as from the grouped kernels.
    const bool can_be_invariant = !layer_.up.is_packed() && layer_.activation.is_fusable();
    if (!x.is_cuda() || x.element_size() != 2 || multiplier_ == Multiplier::kTorch || count == 0 ||
        experts == 0 || (multiplier_ == Multiplier::kInvariant && !can_be_invariant) ||
        !is_decoding(count, ids_.size(1), experts)) {
      return false;
    }
    const at::Tensor hidden = make({count, inner}), outputs = make({count, x.size(1)});
    const at::Tensor inverse_order = make({count}, at::kInt);
    DecodeJob job{*dtype_of(x.scalar_type()),
                  ids(),
                  count,
                  describe({readable(x), x.stride(0), x.stride(1)}, layer_.up, layer_.up_bias),
                  describe({writable(hidden), inner, 1}, layer_.down, layer_.down_bias),
                  reinterpret_cast<int32_t*>(writable(inverse_order))};
    job.is_invariant = multiplier_ == Multiplier::kInvariant;
    job.up.assignments_per_row = ids_.size(1);
    job.up.activation = layer_.activation;
    job.up.result = writable(hidden), job.down.result = writable(outputs);
    if (keeps_) {
      sort(), make_preactivation();
      job.preactivation = writable(preactivation_.zero_());
      job.kept_inverse_order = route_data(routes_, kInverseOrder);
    }
    if (!call_.kernels().run_fused(job, x.device())) return false;
    layer_.combine(result, outputs, job.inverse_order, true);
    return true;
  }

  const ExpertLayer& layer_;
  const Call& call_;
  const bool keeps_;
  Multiplier multiplier_;
  at::Tensor ids_, preactivation_, routes_, offsets_;
};

}  // namespace

at::Tensor Moe::run(const Call& call, Input x, Input up, Input down, Input ids, Input weights,
                    OptionalInput up_bias, OptionalInput down_bias, bool transposed,
                    Text activation, std::optional<double> limit, OptionalInput up_scales,
                    OptionalInput down_scales, Text format) {
  const ExpertLayer layer(call.backend, x, up, down, weights, up_bias, down_bias,
                          {transposed, activation, limit, up_scales, down_scales, format});
  return std::get<0>(Forward(layer, ids, false).run());
}

MoeSaved MoeForward::run(const Call& call, Input x, Input up, Input down, Input ids, Input weights,
                         OptionalInput up_bias, OptionalInput down_bias, bool transposed,
                         Text activation, std::optional<double> limit, OptionalInput up_scales,
                         OptionalInput down_scales, Text format) {
  const ExpertLayer layer(call.backend, x, up, down, weights, up_bias, down_bias,
                          {transposed, activation, limit, up_scales, down_scales, format});
  return Forward(layer, ids, true).run();
}

}  // namespace gpuops
