// What follows a product and its bias.
#pragma once

#include "base/dtype.h"

namespace gpuops {

// kSwishOai is gpt-oss's gate, x sigmoid(1.702 x). Its gates and values alternate, and each value
// gains 1.
enum class ActivationFunction : uint8_t {
  kNone,
  kRelu,
  kGelu,
  kGeluTanh,
  kSilu,
  kRelu2,
  kSwishOai
};

struct Activation {
  ActivationFunction function = ActivationFunction::kNone;
  // The result is function(first half of a row) * second half.
  bool is_gated = false;
  // Unless 0, it first caps the gate, and the value on both sides.
  double limit = 0;

  GPUOPS_HOST_DEVICE bool is_none() const { return function == ActivationFunction::kNone; }
  // Whether a product's own epilogue can have it.
  GPUOPS_HOST_DEVICE bool is_fusable() const {
    return function <= ActivationFunction::kSilu && limit == 0;
  }
  GPUOPS_HOST_DEVICE bool alternates() const { return function == ActivationFunction::kSwishOai; }
  // Columns of the pre-activation for each one of the result.
  GPUOPS_HOST_DEVICE int halves() const { return is_gated ? 2 : 1; }
};

// An activation as a pass of its own, for products whose kernel does not fuse it. The result is
// [rows, width], and like the pre-activation it is contiguous.
struct ActivationJob {
  Activation activation;
  DType dtype;
  int64_t rows, width;
  const char* source;  // which may be the result, unless gated
  DType source_dtype;  // the result's, or its accumulator's
  int64_t source_pitch;
  char* result;
  char* preactivation;  // if not null, gets the source, rounded
};

// A row's dot product comes in parts that each cover this many columns.
constexpr int kDotSpan = 64;

// Turns the gradient of an activation's result into that of its pre-activation. All of these are
// contiguous, and have a row for each row of the gradient.
struct ActivationGradient {
  const char* preactivation;  // null for none of this
  char* pre_gradient;
  // For an expert layer, whose rows are scaled after the activation. Otherwise all three are null.
  const char* row_scales;  // in the accumulator's dtype, like `dots`
  char* scaled_result;     // the activation's result, times the row's scale
  char* dots;              // that result, unscaled, dotted with the gradient: [rows, parts]
};

struct ActivationGradientJob {
  Activation activation;
  DType dtype;
  int64_t rows, width;
  const char* gradient;  // contiguous
  ActivationGradient tensors;
};

}  // namespace gpuops
