// The arithmetic of a row's cross-entropy, for one GPU thread or one CPU vector.
//
// `Math` has exp2 and tanh for the type V. This header includes nothing, so that cpu/simd can
// compile it for each instruction set.
#pragma once

namespace gpuops {
namespace {

// Of a row's z: the largest, the sum of exp(z - largest), and the plain sum.
template <class Acc>
struct RowTotals {
  Acc largest, exponentials, sum;
};

template <class Math, class V, bool IsCapped>
class CrossEntropyMath {
  using Acc = typename Math::Scalar;

 public:
  GPUOPS_MATH explicit CrossEntropyMath(const CrossEntropyJob& job)
      : scale_(IsCapped ? job.scale / job.softcap : job.scale),
        softcap_(job.softcap),
        own_share_(1 - job.smoothing),
        even_share_(job.smoothing / job.classes) {}

  GPUOPS_MATH V z_of(V logit) const {
    return IsCapped ? softcap_ * Math::tanh(logit * scale_) : logit * scale_;
  }

  static GPUOPS_MATH V exp(V x) { return Math::exp2(x * Acc(kLog2E)); }

  // Without smoothing, a masked class's -inf stays out of it.
  GPUOPS_MATH Acc loss(const RowTotals<Acc>& row, Acc log_of_exponentials, Acc target_z) const {
    if (even_share_ == 0) return (row.largest - target_z) + log_of_exponentials;
    return (row.largest - own_share_ * target_z - even_share_ * row.sum) + log_of_exponentials;
  }

  // `inverse` is 1 over the row's exponentials.
  GPUOPS_MATH V gradient(V logit, bool is_target, Acc largest, Acc inverse, Acc weight) const {
    const V inner = IsCapped ? Math::tanh(logit * scale_) : logit * scale_;
    const V share = exp((IsCapped ? softcap_ * inner : inner) - largest) * inverse;
    const V slope = (share - (is_target ? own_share_ + even_share_ : even_share_)) * weight;
    return IsCapped ? slope * (Acc(1) - inner * inner) : slope;
  }

 private:
  const Acc scale_, softcap_, own_share_, even_share_;
};

}  // namespace
}  // namespace gpuops
