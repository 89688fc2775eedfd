// Who multiplies, and on which kernel.
#pragma once

#include <cstdint>

namespace gpuops {

// The values of GPUOPS_MATMUL.
enum class Multiplier { kAuto, kNative, kInvariant, kTorch };

// A backend's best way with a product and its activation.
struct Offer {
  bool fuses;
  bool beats_library;
};

// Whether a backend reads a quantised weight as it is stored, and then fuses any activation.
enum class PackedOffer { kNone, kUnfused, kFused };

// Unfused, an activation is a pass of its own. So it is after ATen's product.
enum class Route { kAten, kUnfused, kFused };

constexpr Route choose_route(Multiplier multiplier, Offer offer) {
  if (multiplier == Multiplier::kTorch || (multiplier == Multiplier::kAuto && !offer.beats_library))
    return Route::kAten;
  return offer.fuses ? Route::kFused : Route::kUnfused;
}

enum class GemmKernel : uint8_t { kPlanned, kGemv, kTensorCores, kSimt };

// How a kernel cuts a product. What a family's kernels do not have, they ignore.
struct Tiling {
  int tile = 0;     // in the family's table of tiles
  int splits = 1;   // parts of K, summed in a fixed order
  int columns = 0;  // how much of the tile's width is used
  // The kernel computes c^T = b^T a^T, so that rows of a lie along the width, which moves in small
  // steps. Its splits form a cluster, and are summed inside the kernel.
  bool is_swapped = false;
  // The tiles of a cluster, whose blocks share their loads. Both are powers of two.
  int cluster_rows = 1, cluster_columns = 1;
};

// Stands in for the planner's choice, so that tests and tuning reach the plan that they mean. It is
// ignored where that kernel cannot take the product.
struct ForcedGemmPlan {
  GemmKernel kernel = GemmKernel::kPlanned;
  Tiling tiling;
};

}  // namespace gpuops
