// The tiles of grouped_matmul's weight gradient. The rows of a group are the depth of its product.
#include "kernels/gemm/sm90/grouped_job.cuh"

namespace gpuops::kernels::hopper {
namespace {

template <class Tile>
struct OuterJob : GroupedJob {
  struct Work {
    GroupPart part;
    uint32_t number;
    int32_t row, column, steps;
  };

  // An empty group takes one step over zeros.
  GPUOPS_DEVICE Work work(uint32_t i) const {
    const uint32_t number = tiles_per_part.divide(i);
    const GroupPart part = table.part(number);
    const TilePlace place =
        place_in_bands(i - number * tiles_per_part.divisor,
                       ceil_div(uint32_t(job.gemm.m), Tile::kRows), across, kBandRows);
    return {part, number, int32_t(place.down * Tile::kRows), int32_t(place.across * Tile::kColumns),
            larger(ceil_div(int32_t(part.end_row - part.first_row), kStageDepth), 1)};
  }

  // The engine loads an operand that has no index, except in a last step that would reach into the
  // next group.
  GPUOPS_DEVICE void produce(const Work& work, Ring<Tile>& ring) const {
    const uint32_t end = work.part.end_row;
    uint32_t depth = work.part.first_row;
    ThreadIndices<kStageDepth> coming(job.picker, depth, end);
#pragma unroll 1
    for (int step = 0; step < work.steps; ++step, depth += kStageDepth) {
      const auto picked = coming.rows(job.picker);
      coming = {job.picker, depth + kStageDepth, end};
      const auto rows = [&](bool picks) {
        return picks ? picked : ThreadIndices<kStageDepth>({}, depth, end).rows({});
      };
      const bool is_whole = depth + kStageDepth <= end;
      const bool picks_a = job.picker_of(kA).has_index(), picks_b = job.picker_of(kB).has_index();
      const bool loads_a = is_whole && !picks_a, loads_b = is_whole && !picks_b;
#pragma unroll 1
      for (int plane = 0; plane < Tile::kPlanes; ++plane) {
        const auto stage = ring.wait_to_fill();
        if (threadIdx.x == 0) {
          arrive_expecting(stage.full, (loads_a * Tile::kRows + loads_b * Tile::kColumns) * 128);
          if (loads_a)
            a.load<Tile::kRows>(stage.a, {work.row, int32_t(depth), plane, 0, 0}, stage.full);
          if (loads_b)
            b.load<Tile::kColumns>(stage.b, {work.column, int32_t(depth), plane, 0, 0}, stage.full);
        }
        if (!loads_a) copy<Tile::kRows>(a_rows, stage.a, rows(picks_a), work.row, plane);
        if (!loads_b) copy<Tile::kColumns>(b_rows, stage.b, rows(picks_b), work.column, plane);
        arrive_when_copied(stage.full);
      }
    }
  }

  GPUOPS_DEVICE void sum(const Work& work, Ring<Tile>& ring, uint32_t slab,
                         Sums<Tile::kColumns>& sums) const {
    MainLoop<Tile, false, false, true>{ring, slab}.sum(sums, work.steps);
  }

  GPUOPS_DEVICE Destination destination(const Work& work) const {
    const GemmLaunch& gemm = job.gemm;
    const bool is_partial = work.part.parts > 1;
    return {is_partial ? table.partial_sums<float>(gemm, work.part, work.number)
                       : gemm.operand<typename Tile::Result>(kC, work.part.group, 0),
            {},
            work.row,
            work.column,
            int32_t(gemm.m),
            int32_t(gemm.n),
            c.get(),
            /*ends_with_map=*/true,
            int32_t(work.part.group),
            0,
            is_partial,
            out_of_range};
  }

 private:
  template <int Lines>
  static GPUOPS_DEVICE void copy(const RowCopier& from, uint32_t to, ThreadRows<kStageDepth> rows,
                                 int first, int plane) {
#pragma unroll
    for (int line = 0; line < Lines; line += 64)
      from.copy(to + line * 128, rows, first + line, plane);
  }
};

}  // namespace

void sum_group_outer_products(const GroupedGemm& job, const Operand& a, const Operand& b, int shape,
                              const GroupTable& table, uint32_t* out_of_range, const Chip& chip,
                              Stream stream) {
  grouped_launcher<OuterJob>(job.gemm.number, shape)(job, a, b, table, out_of_range, chip, stream);
}

}  // namespace gpuops::kernels::hopper
