// Each row's cross-entropy from its logits, and their gradient.
#pragma once

#include "plan/index/groups.h"

namespace gpuops {

// The loss is that of z = scale * logit, or of softcap * tanh(z / softcap) unless softcap is 0.
struct LossOptions {
  int64_t ignore_index;
  double smoothing = 0, scale = 1, softcap = 0;
};

// A row whose target is ignored is not read, and gets zeros. Any other target is checked.
struct CrossEntropyJob : LossOptions {
  DType dtype;
  int64_t rows, classes;
  const char* logits;
  int64_t pitch;  // in values
  const int64_t* targets;
  char* losses;  // unrounded
  // Unless null, this gets each row's gradient with respect to scale * logit, times the row's
  // unrounded weight. It may be the logits.
  char* gradient;
  int64_t gradient_pitch;
  const char* row_weights;
};

}  // namespace gpuops
