// Joins the CPU kernels to PyTorch: memory, threads, errors and registration.
#include "ops/backend.h"

#include <sys/mman.h>
#include <torch/library.h>

#include "cpu/cpu.h"
#include "plan/index/groups.h"
#include "torch_compat/tensors.h"
#include "torch_compat/threads.h"

namespace gpuops::cpu {
namespace {

constexpr uint64_t kHugePage = 2 << 20;
// The least size that always holds a whole huge page.
constexpr uint64_t kMinHugeBytes = 2 * kHugePage;

bool huge_pages_allowed() {
  const char* value = std::getenv("GPUOPS_HUGE_PAGES");
  const std::string_view setting = value && *value ? value : "1";
  TORCH_CHECK_VALUE(setting == "0" || setting == "1",
                    "gpuops: GPUOPS_HUGE_PAGES must be '0' or '1', not '", setting, "'");
  return setting == "1";
}

// Faulting in a new result 4 KiB at a time takes several times longer than filling it.
void advise_huge_pages([[maybe_unused]] const void* data, uint64_t bytes) {
  if (bytes < kMinHugeBytes || !huge_pages_allowed()) return;
#ifdef MADV_HUGEPAGE
  const uint64_t begin = round_up(address_of(data), kHugePage);
  const uint64_t end = (address_of(data) + bytes) / kHugePage * kHugePage;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);  // a refusal is harmless
#endif
}

at::Tensor allocate(c10::SymIntArrayRef sizes, at::ScalarType dtype, at::Device device,
                    at::MemoryFormat format) {
  if (results_need_filling()) return allocate_with_aten(sizes, dtype, device, format);
  at::Tensor result = empty_cpu(C10_AS_INTARRAYREF_SLOW(sizes), dtype, false, format);
  advise_huge_pages(result.const_data_ptr(), result.nbytes());
  return result;
}

class CpuKernels final : public Kernels {
#define GPUOPS_DEFINE(Job) \
  void run(const Job& job, at::Device) const override { cpu::run(job); }
  GPUOPS_FOR_EACH_JOB(GPUOPS_DEFINE)
#undef GPUOPS_DEFINE

  Offer offer(const Gemm& gemm, const Fusion&, at::Device) const override {
    return {false, !prefers_aten(gemm)};
  }
  Offer offer(const GroupedGemm&, const Fusion&, at::Device) const override {
    return {false, true};
  }

  PackedOffer offer(const Gemm&, const PackedFactor&, at::Device) const override {
    return PackedOffer::kUnfused;
  }
  PackedOffer offer(const GroupedGemm&, const PackedFactor&, at::Device) const override {
    return PackedOffer::kUnfused;
  }
  void run_packed(const Gemm& gemm, const PackedFactor& b, const Fusion&,
                  at::Device) const override {
    cpu::run(gemm, b);
  }
  void run_packed(const GroupedGemm& job, const PackedFactor& b, const Fusion&,
                  at::Device) const override {
    cpu::run(job, b);
  }
};

}  // namespace

void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& work) {
  share_among_threads(count, count / std::max<int64_t>(grain, 1), work);
}

int thread_count() { return available_threads(); }

void raise_bad_index(const Indices& indices, int64_t index) {
  TORCH_CHECK_INDEX(false, "gpuops::", indices.op.text, ": index ", index,
                    " is out of range for a dimension of length ", indices.bound);
}

void raise_bad_id(const OpName& op, int64_t table, int64_t id, int64_t rows) {
  TORCH_CHECK_INDEX(false, "gpuops::", op.text, ": id ", id, " is out of range for table ", table,
                    ", which has ", rows, " rows");
}

void raise_bad_target(int64_t target, int64_t classes) {
  TORCH_CHECK_INDEX(false, "gpuops::linear_cross_entropy: target ", target, " is out of range for ",
                    classes, " classes");
}

void raise_bad_offset(const Groups& groups, int64_t group) {
  TORCH_CHECK_INDEX(!groups.rises(groups.start(group), groups.end(group)),
                    "gpuops::", groups.ends.op.text, ": the last offset must be ", groups.rows(),
                    ", the number of entries, but is ", groups.end(group),
                    ". " GPUOPS_OFFSETS_ARE_ENDS);
  TORCH_CHECK_INDEX(false, "gpuops::", groups.ends.op.text,
                    ": offsets must rise from 0 to at most ", groups.rows(),
                    ", the number of rows, but offset ", group, " is ", groups.end(group),
                    " after ", groups.start(group));
}

TORCH_LIBRARY_IMPL(gpuops, CPU, library) {
  static const CpuKernels kernels;
  register_operators(library, {allocate, &kernels});
}

}  // namespace gpuops::cpu
