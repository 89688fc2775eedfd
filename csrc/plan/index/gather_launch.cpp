#include "plan/index/gather_launch.h"

namespace gpuops {
namespace {

// A warp's picks from a shorter line fall in a few cache lines, and are cheap without staging.
constexpr int64_t kMinStagedLine = 512;
// Staging reads every 32-byte sector of a line, so most should be wanted.
constexpr int64_t kSectorBytes = 32;
// Every block reads the indices again, so it should serve several lines.
constexpr int64_t kMinStagedLines = 4, kMaxStagedLines = 16;
// Enough blocks that the last wave is a small part of the whole.
constexpr int64_t kBlocksPerSm = 16;

// From here on, the portable kernel has room for only one line, and waits for each.
constexpr int64_t kMinPipelinedLine = kStagedBytes / 2;

// How many lines the pipeline would hold. It needs two, and else has none.
int64_t count_stages(int64_t line, const Chip& chip) {
  const int64_t fitting = chip.dynamic_shared_bytes / (line + 2 * kWidestWord);
  return line < kMinPipelinedLine || fitting < 2 ? 0 : smaller(fitting, kMaxGatherStages);
}

// Single narrow words, picked from contiguous lines that share their indices.
bool suits_staging(const GatherLaunch& launch, const Axes<3>& axes, const Chip& chip) {
  const int64_t word = launch.cut.word, line = launch.indices.bound * word;
  return launch.run == word && word <= 4 && launch.row_stride == word && axes.size() >= 2 &&
         line >= kMinStagedLine &&
         (line <= kStagedBytes - 2 * kWidestWord || count_stages(line, chip) > 0) &&
         axes[0].size >= kCopyThreads / 2 && axes[0].size * kSectorBytes >= line &&
         axes[0].stride[kGatherSource] == 0 && axes[0].stride[kGatherResult] == word &&
         axes[1].stride[kGatherIndex] == 0 && axes[1].size >= kMinStagedLines;
}

void plan_staging(GatherLaunch& launch, const Axes<3>& axes, const Chip& chip) {
  const int64_t line = launch.indices.bound * launch.cut.word;
  const int64_t stages = count_stages(line, chip);
  const int64_t stretches =
      ceil_div(axes[0].size, kStagedIndicesPerThread * (stages ? kPipelinedThreads : kCopyThreads));
  const int64_t outer = count_points(axes) / axes[0].size / axes[1].size;
  const int64_t line_bytes = stages ? round_up(line, kWidestWord) + kWidestWord
                                    : matching_pitch(line, axes[1].stride[kGatherSource]);
  const int64_t fitting = (kStagedBytes - kWidestWord) / line_bytes;
  const int64_t lines = axes[1].size * stretches * outer;
  // A pipeline is best kept full, so its blocks are one wave where they can be.
  const int64_t per_block =
      stages ? ceil_div(axes[1].size, larger(chip.sm_count / (stretches * outer), 1))
             : std::clamp<int64_t>(ceil_div(lines, kBlocksPerSm * chip.sm_count), 1,
                                   std::max(kMaxStagedLines, fitting));
  launch.staging = {
      static_cast<uint32_t>(line_bytes), static_cast<uint32_t>(fitting),
      static_cast<uint32_t>(per_block), static_cast<uint32_t>(stages),
      static_cast<uint32_t>(round_up(ceil_div(axes[0].size, stretches), kCopyThreads))};
  launch.blocks = static_cast<uint32_t>(stretches * ceil_div(axes[1].size, per_block) * outer);
}

// Rows that are picked many times, from more than L2 holds, go a slab of columns at a time. Then
// each comes from memory once, which saves a quarter. Sorted indices lose a twentieth.
GatherJob in_slabs(GatherJob job, const Chip& chip) {
  constexpr int64_t kSlabBytes = 512, kMinPicks = 4;
  const int64_t rows = job.indices.bound;
  if (job.axes.size() == 1 && job.run % kSlabBytes == 0 && rows <= chip.l2_bytes / 3 / kSlabBytes &&
      job.axes[0].size >= kMinPicks * rows && rows * job.run > chip.l2_bytes / 2) {
    job.axes.push_back({job.run / kSlabBytes, {kSlabBytes, 0, kSlabBytes}});
    job.run = kSlabBytes;
  }
  return job;
}

}  // namespace

void for_each_gather_launch(const GatherJob& whole, const Chip& chip,
                            const std::function<void(const GatherLaunch&)>& start) {
  const GatherJob job = in_slabs(whole, chip);
  const uint64_t bits = address_of(job.source) | address_of(job.result) | job.run |
                        (job.indices.bound > 1 ? job.row_stride : 0) |
                        stride_bits(job.axes, kGatherSource) | stride_bits(job.axes, kGatherResult);
  for_each_32_bit_run<3>(job.run, job.axes, {1, 0, 1}, [&](int64_t run, auto& part, auto& origin) {
    GatherLaunch launch{job.source + origin[kGatherSource], job.result + origin[kGatherResult],
                        job.indices, job.row_stride};
    launch.indices.data += origin[kGatherIndex];
    launch.run = static_cast<uint32_t>(run);
    launch.cut = RunCut::of(run, bits);
    launch.is_staged = suits_staging(launch, part, chip);
    const Axes<3> axes = launch.is_staged ? part : launch.cut.with_run_axis(part, run);
    if (launch.is_staged) {
      plan_staging(launch, axes, chip);
    } else {
      launch.shares = static_cast<uint32_t>(count_points(axes));
      launch.blocks = ceil_div(launch.shares, kCopyThreads * launch.cut.shares_per_thread());
    }
    // Halving can leave axes of length 1, for which there might be no room.
    for (const Axis<3>& axis : axes) {
      if (launch.rank < 2 || axis.size > 1) launch.axes[launch.rank++] = Axis32<3>::of(axis);
    }
    start(launch);
  });
}

}  // namespace gpuops
