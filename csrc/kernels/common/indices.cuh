// Reading indices and offsets on a GPU, where a bad one cannot throw.
#pragma once

#include "kernels/common/vendor.h"
#include "plan/index/groups.h"

namespace gpuops::kernels {
namespace {

__device__ int failure_is_reported;

// The first thread to ask prints and fails the stream. The others return and skip their access: if
// they failed it, they might end the kernel before the message was out.
GPUOPS_DEVICE bool is_first_failure() { return atomicExch(&failure_is_reported, 1) == 0; }

__device__ __noinline__ void report_bad_index(OpName op, int64_t index, int64_t bound) {
  if (!is_first_failure()) return;
  printf("gpuops::%s: index %lld is out of range for a dimension of length %lld\n", op.text,
         static_cast<long long>(index), static_cast<long long>(bound));
  fail_stream();
}

[[maybe_unused]] __device__ __noinline__ void report_bad_offset(const Groups& groups,
                                                                int64_t group) {
  if (!is_first_failure()) return;
  const OpName op = groups.ends.op;  // printf cannot read a kernel's arguments
  const long long rows = groups.rows(), start = groups.start(group), end = groups.end(group);
  if (groups.rises(start, end)) {
    printf(
        "gpuops::%s: the last offset must be %lld, the number of entries, but is "
        "%lld. " GPUOPS_OFFSETS_ARE_ENDS "\n",
        op.text, rows, end);
  } else {
    printf(
        "gpuops::%s: offsets must rise from 0 to at most %lld, the number of rows, but offset %lld "
        "is %lld after %lld\n",
        op.text, rows, static_cast<long long>(group), end, start);
  }
  fail_stream();
}

// Turns indices into rows, and keeps a bad one until finish(). Reporting it on the spot would put
// a call between loads that should all be in flight together.
class RowFinder {
 public:
  GPUOPS_DEVICE explicit RowFinder(const Indices& indices) : indices_(indices) {}

  // -1 for none.
  GPUOPS_DEVICE int64_t row_of(int64_t index) {
    const int64_t row = indices_.row_of(index);
    if (row < 0) missed_ = true, bad_index_ = index;
    return row;
  }

  GPUOPS_DEVICE void finish() const {
    if (missed_ && fails_outside(indices_.mode)) {
      report_bad_index(indices_.op, bad_index_, indices_.bound);
    }
  }

 private:
  const Indices& indices_;
  int64_t bad_index_ = 0;
  bool missed_ = false;
};

// Loads Count indices, those for which has(i) holds. The branch on their width stays outside the
// loop, so that the loads overlap.
template <int Count, class Has, class Offset>
GPUOPS_DEVICE void load_indices(int64_t (&values)[Count], const Indices& indices, Has has,
                                Offset offset) {
  if (indices.is_int64) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      values[i] = has(i) ? *reinterpret_cast<const int64_t*>(indices.data + offset(i)) : 0;
    }
  } else {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      values[i] = has(i) ? *reinterpret_cast<const int32_t*>(indices.data + offset(i)) : 0;
    }
  }
}

}  // namespace
}  // namespace gpuops::kernels
