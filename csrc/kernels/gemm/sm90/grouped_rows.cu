// grouped_matmul's tiles. Each lies within one group, so the last of a group may be partly empty.
#include "kernels/gemm/sm90/grouped_job.cuh"

namespace gpuops::kernels::hopper {
namespace {

template <class Tile>
struct RowsJob : GroupedJob {
  struct Work {
    int32_t group, row, end_row, column, steps;
  };

  GPUOPS_DEVICE Work work(uint32_t i) const {
    const GroupPart group = table.group(table.find(&GroupStart::part, tiles_per_part.divide(i)));
    const TilePlace place =
        place_in_bands(i - group.first_part * across.divisor, group.parts, across, kBandRows);
    return {int32_t(group.group), int32_t(group.first_row + place.down * Tile::kRows),
            int32_t(group.end_row), int32_t(place.across * Tile::kColumns),
            ceil_div(int32_t(job.gemm.k), kStageDepth)};
  }

  GPUOPS_DEVICE void produce(const Work& work, Ring<Tile>& ring) const {
    const auto rows =
        ThreadIndices<Tile::kRows>(job.picker, work.row, work.end_row).rows(job.picker);
#pragma unroll 1
    for (int depth = 0; depth < work.steps * kStageDepth; depth += kStageDepth) {
#pragma unroll 1
      for (int plane = 0; plane < Tile::kPlanes; ++plane) {
        const auto stage = ring.wait_to_fill();
        if (threadIdx.x == 0) {
          arrive_expecting(stage.full, Tile::kStageBytes - (threads_copy ? Tile::kABytes : 0));
          b.load<Tile::kColumns>(stage.b, {work.column, depth, plane, work.group, 0}, stage.full);
          // Rows of the next group come along, and feed sums that are never written.
          if (!threads_copy)
            a.load<Tile::kRows>(stage.a, {work.row, depth, plane, 0, 0}, stage.full);
        }
        if (!threads_copy) continue;
        a_rows.copy(stage.a, rows, depth, plane);
        arrive_when_copied(stage.full);
      }
    }
  }

  // A warpgroup without rows leaves the tensor cores to the other one.
  GPUOPS_DEVICE void sum(const Work& work, Ring<Tile>& ring, uint32_t slab,
                         Sums<Tile::kColumns>& sums) const {
    if (work.row + int32_t(slab) * 64 >= work.end_row) {
      ring.pass_over(work.steps * Tile::kPlanes);
    } else if (b.is_deep) {
      MainLoop<Tile, true, true, true>{ring, slab}.sum(sums, work.steps);
    } else {
      MainLoop<Tile, true, false, true>{ring, slab}.sum(sums, work.steps);
    }
  }

  GPUOPS_DEVICE Destination destination(const Work& work) const {
    return {job.gemm.matrix[kC],
            job.gemm.operand<typename Tile::Result>(kBias, work.group, 0),
            work.row,
            work.column,
            work.end_row,
            int32_t(job.gemm.n),
            c.get(),
            /*ends_with_map=*/false,
            0,
            0,
            false,
            out_of_range};
  }
};

}  // namespace

void multiply_group_rows(const GroupedGemm& job, const Operand& a, const Operand& b, int shape,
                         const GroupTable& table, uint32_t* out_of_range, const Chip& chip,
                         Stream stream) {
  grouped_launcher<RowsJob>(job.gemm.number, shape)(job, a, b, table, out_of_range, chip, stream);
}

}  // namespace gpuops::kernels::hopper
