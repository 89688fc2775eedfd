// What the two grouped kernels share: their arguments, and a producer warpgroup that gathers.
#pragma once

#include "kernels/gemm/sm90/persistent.cuh"
#include "kernels/gemm/sm90/row_copier.cuh"
#include "kernels/gemm/sm90/tensor_map.cuh"

namespace gpuops::kernels::sm90 {

struct GroupedJob {
  static constexpr int kProducerRegisters = 56;

  MappedOperand a, b;
  MappedResult c;
  RowCopier a_rows, b_rows;
  GroupedGemm job;
  GroupTable table;
  FastDivider tiles_n, tiles_per_part;
  uint32_t* needs_repair;
  uint32_t swizzle;
  bool threads_copy;  // else TMA loads everything

  GPUOPS_DEVICE uint32_t cluster() const { return 1; }
  // Thread 0 arrives with the bytes that TMA will load, and copying threads as they finish.
  GPUOPS_DEVICE uint32_t producer_arrivals() const { return threads_copy ? 1 + kWarpGroup : 1; }
  GPUOPS_DEVICE bool is_producer(int) const { return threads_copy || threadIdx.x == 0; }
  GPUOPS_DEVICE uint32_t work_count() const { return table.parts() * tiles_per_part.divisor; }

  GPUOPS_DEVICE void prefetch() const {
    prefetch_tensormap(a.map);
    prefetch_tensormap(b.map);
    if (c.is_mapped) prefetch_tensormap(c.map);
  }

  template <class Tile>
  static GroupedJob of(const GroupedGemm& job, const Operand& a, const Operand& b,
                       const GroupTable& table, uint32_t* needs_repair, const Chip& chip) {
    GemmLaunch results = job.gemm;
    if (!job.groups_along_k) results.batch_size[0] = 1;
    const int64_t tiles_m = job.groups_along_k ? ceil_div(job.gemm.m, Tile::kRows) : 1;
    const int64_t tiles_n = ceil_div(job.gemm.n, Tile::kColumns);
    return {MappedOperand::of(a, Tile::kRows),
            MappedOperand::of(b, Tile::kColumns),
            MappedResult::of(results),
            RowCopier::of(a),
            RowCopier::of(b),
            job,
            table,
            FastDivider::of(tiles_n),
            FastDivider::of(tiles_m * tiles_n),
            needs_repair,
            uint32_t(raster_swizzle(chip)),
            job.groups_along_k || job.picker.has_index()};
  }
};

template <template <class> class Job, class T, int Shape>
void launch_grouped(const GroupedGemm& job, const Operand& a, const Operand& b,
                    const GroupTable& table, uint32_t* needs_repair, const Chip& chip,
                    Stream stream) {
  using Chosen = Tile<T, Shape>;
  const Job<Chosen> arguments{GroupedJob::of<Chosen>(job, a, b, table, needs_repair, chip)};
  const int64_t most_work = int64_t{table.most_parts} * arguments.tiles_per_part.divisor;
  launch_persistent<Chosen>(arguments, smaller(most_work, Chosen::kBlocksAtOnce * chip.sm_count), 1,
                            kInt32Bound, chip, stream);
}

// The instantiation of Job for a dtype and one of kGroupedShapes.
template <template <class> class Job>
auto grouped_launcher(DType dtype, int shape) {
  return with_tensor_core_type(dtype, [shape](auto value) {
    using T = decltype(value);
    if constexpr (std::is_same_v<T, float>) {
      return launch_grouped<Job, float, kFloatTileShape>;
    } else {
      return shape == kGroupedShapes[0]   ? &launch_grouped<Job, T, kGroupedShapes[0]>
             : shape == kGroupedShapes[1] ? &launch_grouped<Job, T, kGroupedShapes[1]>
                                          : &launch_grouped<Job, T, kGroupedShapes[2]>;
    }
  });
}

}  // namespace gpuops::kernels::sm90
