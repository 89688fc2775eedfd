#include "ops/diagnostics.h"

#include <algorithm>
#include <atomic>

namespace gpuops {
namespace {

thread_local std::vector<const char*> noted;
thread_local ForcedGemmPlan forced;
std::atomic<FeatureCap> cap{FeatureCap::kBest};

}  // namespace

void note_kernel(const char* name) {
  if (std::find(noted.begin(), noted.end(), name) == noted.end()) noted.push_back(name);
}

std::vector<std::string> take_noted_kernels() {
  std::vector<std::string> names(noted.begin(), noted.end());
  noted.clear();
  return names;
}

FeatureCap feature_cap() { return cap.load(std::memory_order_relaxed); }

void set_feature_cap(FeatureCap value) { cap.store(value, std::memory_order_relaxed); }

const ForcedGemmPlan& forced_gemm_plan() { return forced; }

void set_forced_gemm_plan(const ForcedGemmPlan& plan) { forced = plan; }

}  // namespace gpuops
