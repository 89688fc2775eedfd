// Each row's cross-entropy from its logits, and their gradient.
#pragma once

#include "plan/index/groups.h"

namespace gpuops {

// The loss is that of z = scale * logit, or of softcap * tanh(z / softcap) unless softcap is 0.
struct LossOptions {
  int64_t ignore_index;
  double smoothing = 0, scale = 1, softcap = 0;
};

// The tokens that count come first, and only the device knows how many they are.
struct LiveTokens {
  const int32_t* count;  // null for all
  int32_t first;         // of the chunk at hand

  GPUOPS_HOST_DEVICE int32_t among(int32_t tokens) const {
    return count ? smaller(larger(*count - first, 0), tokens) : tokens;
  }
};

// A product that sums over the tokens reads on to the next multiple of this, and at least one.
constexpr int kLiveTokenUnit = 64;

// Of some of a row's z: the largest, the sum of exp(z - largest), the plain sum, and the target's
// if it is among them, or else 0. Beside stored exponentials, `largest` is what they subtract,
// their sum leaves out the target's, and `sum` is whether `largest` is not 0.
struct alignas(16) LogitTotals {
  float largest, exponentials, sum, target_z;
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
  // The rest is for a GPU. With `parts`, the loss comes from so many totals of each row, and not
  // from its logits. The first one then becomes the whole row's.
  LogitTotals* totals;
  int64_t totals_pitch, parts;
  LiveTokens live;  // no product reads the gradient of the rows that lie far past these
  // The product stores exponentials in place of logits, which head_product.h explains. The weights
  // then give these two factors for each row, and `gradient` only points at the exponentials.
  bool has_exponentials;
  float *row_scales, *target_factors;
};

}  // namespace gpuops
