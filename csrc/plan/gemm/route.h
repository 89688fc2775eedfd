// Which kernel multiplies.
#pragma once

#include <cstdint>

namespace gpuops {

enum class Route : uint8_t { kPlanned, kGemv, kTensorCores, kSimt };

// Stands in for the planner's choice, so that tests and tuning reach the plan that they mean. It is
// ignored where that kernel cannot take the product.
struct ForcedGemmPlan {
  Route route = Route::kPlanned;
  int tile = 0;  // in the family's table of tiles
  int cluster = 1, splits = 1;
};

}  // namespace gpuops
