// A loop nest that walks several operands at once.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "base/integer.h"
#include "base/small_vector.h"

namespace gpuops {

template <size_t Operands>
using Offsets = std::array<int64_t, Operands>;

template <size_t Operands>
struct Axis {
  int64_t size;
  Offsets<Operands> stride;
};

// Innermost first. No axis is empty, and a nest without axes visits one point.
template <size_t Operands>
using Axes = SmallVector<Axis<Operands>, 3>;

// Wraps `axes` in one more loop, merged with the outermost one where every operand allows it.
template <size_t Operands>
void add_outer_axis(Axes<Operands>& axes, const Axis<Operands>& outer) {
  if (outer.size == 1) return;
  bool merges = !axes.empty();
  for (size_t i = 0; merges && i < Operands; ++i) {
    merges = outer.stride[i] == axes.back().stride[i] * axes.back().size;
  }
  if (merges) {
    axes.back().size *= outer.size;
  } else {
    axes.push_back(outer);
  }
}

// The same points, visited in the memory order of operand `leader`, in as few loops as possible.
template <size_t Operands>
Axes<Operands> in_memory_order(Axes<Operands> axes, int leader) {
  std::sort(axes.begin(), axes.end(),
            [&](const auto& a, const auto& b) { return a.stride[leader] < b.stride[leader]; });
  Axes<Operands> merged;
  for (const auto& axis : axes) add_outer_axis(merged, axis);
  return merged;
}

template <size_t Operands>
int64_t count_points(const Axes<Operands>& axes) {
  int64_t points = 1;
  for (const auto& axis : axes) points *= axis.size;
  return points;
}

// Where point number `point` of the loops from `first_axis` outwards lies in each operand.
template <size_t Operands>
Offsets<Operands> locate(const Axes<Operands>& axes, int64_t point, size_t first_axis = 0) {
  Offsets<Operands> offsets{};
  for (size_t a = first_axis; a < axes.size(); ++a) {
    const int64_t outer = a + 1 < axes.size() ? point / axes[a].size : 0;
    const int64_t coordinate = point - outer * axes[a].size;
    for (size_t i = 0; i < Operands; ++i) offsets[i] += coordinate * axes[a].stride[i];
    point = outer;
  }
  return offsets;
}

// Calls visit(offsets, count) for each stretch of the innermost loop within points [begin, end).
template <size_t Operands, class Visit>
void for_each_line(const Axes<Operands>& axes, int64_t begin, int64_t end, Visit&& visit) {
  const int64_t length = axes.empty() ? 1 : axes[0].size;
  const Axis<Operands> second = axes.size() > 1 ? axes[1] : Axis<Operands>{1, {}};
  while (begin < end) {
    // Dividing takes longer than a short line, so whole lines step along the second loop.
    Offsets<Operands> at = locate(axes, begin);
    const int64_t start = begin % length;
    for (int64_t lines = start ? 1 : second.size - begin / length % second.size;
         lines > 0 && begin < end; --lines) {
      const int64_t count = std::min(end - begin, length - start);
      visit(at, count);
      begin += count;
      for (size_t i = 0; i < Operands; ++i) at[i] += second.stride[i];
    }
  }
}

template <size_t Operands>
Offsets<Operands> innermost_stride(const Axes<Operands>& axes) {
  return axes.empty() ? Offsets<Operands>{} : axes[0].stride;
}

// Every stride of `operand`, ORed together for widest_word.
template <size_t Operands>
uint64_t stride_bits(const Axes<Operands>& axes, int operand) {
  uint64_t bits = 0;
  for (const auto& axis : axes) bits |= axis.stride[operand];
  return bits;
}

// Halves the nest until its points and all offsets fit in 31 bits, and calls
// visit(part, origin) for each part. Kernels then need no 64-bit index arithmetic. Each point
// counts `weight` times.
template <size_t Operands, class Visit>
void for_each_32_bit_part(const Axes<Operands>& axes, Visit&& visit, Offsets<Operands> origin = {},
                          int64_t weight = 1) {
  int64_t total_reach = 0, longest_reach = 0;
  size_t longest = 0;
  for (size_t a = 0; a < axes.size(); ++a) {
    const int64_t stride = *std::max_element(axes[a].stride.begin(), axes[a].stride.end());
    const int64_t reach = (axes[a].size - 1) * std::max<int64_t>(stride, 1);
    total_reach += reach;
    if (reach > longest_reach) longest_reach = reach, longest = a;
  }
  if (total_reach < kInt32Bound && count_points(axes) * weight < kInt32Bound) {
    visit(axes, origin);
    return;
  }
  Axes<Operands> half = axes;
  half[longest].size = axes[longest].size / 2;
  for_each_32_bit_part(half, visit, origin, weight);
  for (size_t i = 0; i < Operands; ++i) origin[i] += half[longest].size * half[longest].stride[i];
  half[longest].size = axes[longest].size - half[longest].size;
  for_each_32_bit_part(half, visit, origin, weight);
}

// An axis as a kernel takes it, once for_each_32_bit_part has bounded it.
template <size_t Operands>
struct Axis32 {
  FastDivider size;
  uint32_t stride[Operands];

  static Axis32 of(const Axis<Operands>& axis) {
    Axis32 narrow{FastDivider::of(axis.size), {}};
    for (size_t i = 0; i < Operands; ++i) narrow.stride[i] = static_cast<uint32_t>(axis.stride[i]);
    return narrow;
  }
};

}  // namespace gpuops
