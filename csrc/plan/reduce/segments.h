// Work on entries that lie in consecutive groups, where each entry gathers a row.
#pragma once

#include "base/dtype.h"
#include "plan/index/groups.h"

namespace gpuops {

// An entry is left out if it lies past the last group, or if it has no row.
struct Entries {
  Groups groups;
  RowPicker rows;
  RowPicker weight_rows;  // the row of the weights, and of a result that has one for each entry

  GPUOPS_HOST_DEVICE int64_t count() const { return groups.rows(); }
  GPUOPS_HOST_DEVICE int64_t in_groups() const { return groups.start(groups.count); }
};

// Two wide rows then have a pitch of 32 bits, with which a GPU finds a row in one instruction.
constexpr int64_t kRowWidthBound = int64_t{1} << 28;

// Rows whose values are contiguous.
struct DenseRows {
  const char* data;
  uint32_t pitch;  // in bytes

  template <class T>
  GPUOPS_HOST_DEVICE const T* at(uint32_t row, int64_t column = 0) const {
    return reinterpret_cast<const T*>(data + uint64_t{row} * pitch) + column;
  }
};

// Each row of the weights has a value for each head, a run of `head_width` columns.
struct EntryWeights {
  DenseRows rows;  // null for none
  bool are_float32;
  int64_t head_width;
};

// The result is contiguous, and the width is not 0. Running a job also checks the offsets, and the
// index of each entry in a group.
struct SegmentOperands {
  DType dtype;
  Entries entries;
  int64_t width;
  DenseRows gathered[2];  // by an entry's row
  DenseRows own[2];       // by its group
  EntryWeights weights;
  float sign;  // -1 turns a max into a min
  char* result;
};

// What becomes of each group. Unrounded operands have the accumulator's dtype.
enum class Reduction : uint8_t {
  kSum,      // of weight * gathered
  kExtreme,  // the largest sign * weight * gathered, times the sign
  // Unrounded [groups, 2, width]: that largest term, and each tie's share of sign * own, the
  // gradient.
  kTies,
  // The gradient of an extreme, over the transposed graph. It gathers kTies' two rows, and owns x.
  kWinners,
  // Unrounded [groups, 2, width]: what to subtract before exp, and to multiply by after it.
  kSoftmax,
  kProducts,  // unrounded: the sum of the two gathered rows' products
};

// An unrounded result is left unwritten for an empty group, since no entry will ask for it.
constexpr bool has_accumulator_result(Reduction r) {
  return r == Reduction::kTies || r == Reduction::kSoftmax || r == Reduction::kProducts;
}

struct SegmentJob : SegmentOperands {
  Reduction reduction;
  bool divides;                 // a sum by its number of entries
  bool ties_with_zero = false;  // a largest term of zero counts one more tie
  int64_t result_gap =
      0;  // on a CPU, the values that lie between one row of the result and the next
};

template <Reduction R>
using ReductionTag = std::integral_constant<Reduction, R>;

// Calls visit(ReductionTag{}, T{}).
template <class Visit>
void with_reduction(const SegmentJob& job, Visit&& visit) {
  with_float_type(job.dtype, [&](auto value) {
    switch (job.reduction) {
      case Reduction::kSum:
        return visit(ReductionTag<Reduction::kSum>{}, value);
      case Reduction::kExtreme:
        return visit(ReductionTag<Reduction::kExtreme>{}, value);
      case Reduction::kTies:
        return visit(ReductionTag<Reduction::kTies>{}, value);
      case Reduction::kWinners:
        return visit(ReductionTag<Reduction::kWinners>{}, value);
      case Reduction::kSoftmax:
        return visit(ReductionTag<Reduction::kSoftmax>{}, value);
      case Reduction::kProducts:
        return visit(ReductionTag<Reduction::kProducts>{}, value);
    }
  });
}

// What becomes of each entry. One that is left out gives zeros.
enum class EntryValue : uint8_t {
  kGroup,  // int32, or the number of groups for none
  // For each head, in the weights' dtype: gathered times own, and times an unrounded own[1] if it
  // exists.
  kDot,
  kWinnersDot,  // the same for an extreme, where it owns kTies' two rows
  // For these two, an entry's weight row is its row.
  kSoftmax,          // of gathered, where it owns Reduction::kSoftmax's two rows
  kSoftmaxGradient,  // from the gathered result and gradient, where it owns their kProducts
};

struct EntryJob : SegmentOperands {
  EntryValue value;

  bool is_dot() const { return value == EntryValue::kDot || value == EntryValue::kWinnersDot; }
};

// A softmax, or its gradient. The entries own the summary's result. A CPU runs one after the other,
// and a GPU does both in one pass.
struct SoftmaxJob {
  SegmentJob summary;
  EntryJob shares;
};

}  // namespace gpuops
