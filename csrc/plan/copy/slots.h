// How GPU threads share a run of bytes.
#pragma once

#include "base/axes.h"

namespace gpuops {

// A thread takes one word, or one slot: the part of a run that falls in one aligned 16 bytes of the
// destination. A slot is read word by word but written whole.
struct RunCut {
  uint8_t word;
  bool in_slots;

  // Words of 4 bytes and more reach memory speed as they are. In a run of under four slots, most
  // slots would be partly empty.
  static RunCut of(int64_t run, uint64_t alignment_bits) {
    const int word = widest_word(alignment_bits | run);
    return {static_cast<uint8_t>(word), word <= 2 && run >= 4 * kWidestWord};
  }

  // `axes` with the threads' share of the run as axis 0. That axis has no strides, because kernels
  // work out where a share lies from its number.
  template <size_t Operands>
  Axes<Operands> with_run_axis(const Axes<Operands>& axes, int64_t run) const {
    Axes<Operands> all{
        {in_slots ? ceil_div(run + kWidestWord - word, kWidestWord) : run / word, {}}};
    all.append(axes.begin(), axes.end());
    return all;
  }

  // Enough loads in flight to hide the latency of memory, within the registers of a full SM.
  GPUOPS_HOST_DEVICE constexpr int shares_per_thread() const {
    return in_slots ? 2 : word >= 8 ? 4 : 8;
  }
};

constexpr int kCopyThreads = 256;

// A longer run is cut up, so that offsets within a run and between runs add up within 32 bits.
constexpr int64_t kMaxRun = int64_t{1} << 30;

// Calls visit(run, axes, origin) for parts that together cover the runs along `axes`, each small
// enough for 32-bit arithmetic. `step` is how far each operand moves per byte of the run.
template <size_t Operands, class Visit>
void for_each_32_bit_run(int64_t run, const Axes<Operands>& axes, const Offsets<Operands>& step,
                         Visit&& visit) {
  for (int64_t start = 0; start < run; start += kMaxRun) {
    Offsets<Operands> origin;
    for (size_t i = 0; i < Operands; ++i) origin[i] = start * step[i];
    const int64_t length = std::min(kMaxRun, run - start);
    for_each_32_bit_part(
        axes, [&](const auto& part, const auto& at) { visit(length, part, at); }, origin,
        /*weight=*/length);
  }
}

}  // namespace gpuops
