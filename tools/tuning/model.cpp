// The planners' own candidates and predictions, for model.py. No address is read.
#include "plan/gemm/simt.h"
#include "plan/gemm/sm90_timing.h"

using namespace gpuops;

namespace {

constexpr size_t kConstantBytes = sizeof(GemmTuning) - offsetof(GemmTuning, sm90);

struct Product {
  int64_t is_for_tensor_cores, value_bytes, m, n, k, batch, transposes_a, transposes_b, activation;
};

// The fields of a ForcedGemmPlan. The planned kernel stands for cuBLAS.
struct Plan {
  int64_t kernel, tile, splits, columns, is_swapped, cluster_rows, cluster_columns;
};

constexpr Activation kActivations[] = {
    {}, {ActivationFunction::kGelu}, {ActivationFunction::kSilu, true}};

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

extern "C" size_t list_plans(const Product* product, int sm_count, Plan* plans) {
  const GemmLaunch gemm = describe(*product);
  size_t count = 0;
  if (product->is_for_tensor_cores) {
    for (const Sm90Plan& p : sm90_candidates(gemm, kActivations[product->activation], {sm_count})) {
      plans[count++] = {int(GemmKernel::kTensorCores),
                        p.tile,
                        p.splits,
                        p.columns,
                        p.is_swapped,
                        p.cluster_rows,
                        p.cluster_columns};
    }
  } else {
    for (const SimtPlan& p : simt_candidates(gemm, {sm_count}))
      plans[count++] = {int(GemmKernel::kSimt), p.tile, p.splits, 0, 0, 1, 1};
  }
  return count;
}

// A time for each of `count` products, each with its plan.
extern "C" void predict(int count, const Product* products, const Plan* plans, int sm_count,
                        const double* constants, double* times) {
  GemmTuning tuning{sm_count};
  std::memcpy(reinterpret_cast<char*>(&tuning) + offsetof(GemmTuning, sm90), constants,
              kConstantBytes);
  Chip chip{sm_count};
  chip.tuning = &tuning;
  for (int i = 0; i < count; ++i) {
    const GemmLaunch gemm = describe(products[i]);
    const Plan& p = plans[i];
    chip.forced = {GemmKernel(p.kernel),
                   {int(p.tile), int(p.splits), int(p.columns), p.is_swapped != 0,
                    int(p.cluster_rows), int(p.cluster_columns)}};
    times[i] = chip.forced.kernel == GemmKernel::kTensorCores
                   ? plan_sm90(gemm, kActivations[products[i].activation], chip)->time
               : chip.forced.kernel == GemmKernel::kSimt ? plan_simt(gemm, chip).time
                                                         : least_cublas_time(gemm, false, chip);
  }
}
