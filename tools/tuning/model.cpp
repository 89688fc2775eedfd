// The planners' own candidates and predictions, for model.py. No address is read.
#include "plan/gemm/simt.h"
#include "plan/gemm/sm90_timing.h"

using namespace gpuops;

namespace {

constexpr size_t kConstantBytes = sizeof(GemmTuning) - offsetof(GemmTuning, sm90);

struct Product {
  int64_t is_for_tensor_cores, value_bytes, m, n, k, batch, transposes_a, transposes_b;
};

GemmLaunch describe(const Product& p) {
  char* const aligned = reinterpret_cast<char*>(1 << 20);
  return {GemmDTypes::all(p.value_bytes == 2 ? DType::kBFloat16 : DType::kFloat32),
          p.m,
          p.n,
          p.k,
          {p.transposes_a ? Matrix{aligned, 1, p.m} : Matrix{aligned, p.k, 1},
           p.transposes_b ? Matrix{aligned, 1, p.k} : Matrix{aligned, p.n, 1},
           {},
           {aligned, p.n, 1}},
          {p.batch, 1},
          {{p.m * p.k, p.k * p.n, 0, p.m * p.n}}};
}

}  // namespace

extern "C" size_t present_constants(double* constants) {
  std::memcpy(constants, &kH100Tuning.sm90, kConstantBytes);
  return kConstantBytes / sizeof(double);
}

// Writes each candidate as a ForcedGemmPlan and its time. cuBLAS comes last, as the planned route.
extern "C" size_t predict(const Product* product, int sm_count, const double* constants,
                          double (*rows)[5]) {
  GemmTuning tuning{sm_count};
  std::memcpy(reinterpret_cast<char*>(&tuning) + offsetof(GemmTuning, sm90), constants,
              kConstantBytes);
  Chip chip{sm_count};
  chip.tuning = &tuning;
  const GemmLaunch gemm = describe(*product);
  size_t count = 0;
  const auto add = [&](Route route, double tile, double cluster, double splits, double time) {
    const double row[] = {double(route), tile, cluster, splits, time};
    std::copy(row, row + 5, rows[count++]);
  };
  if (product->is_for_tensor_cores) {
    for (const Sm90Plan& plan : sm90_candidates(gemm, product->transposes_b, chip))
      add(Route::kTensorCores, plan.shape, plan.cluster, plan.splits,
          estimate_time(gemm, plan, chip));
  } else {
    for (const SimtPlan& plan : simt_candidates(gemm, chip))
      add(Route::kSimt, plan.tile, 1, plan.splits, plan.time);
    add(Route::kPlanned, 0, 1, 1, least_cublas_time(gemm, false, chip));
  }
  return count;
}
