// The tiles of grouped_matmul's weight gradient. The rows of a group are the K of its product.
#include "kernels/gemm/sm90/grouped_job.cuh"

namespace gpuops::kernels::sm90 {
namespace {

template <class Tile>
struct OuterJob : GroupedJob {
  using Store = TileStore<Tile>;
  // The producer also holds the coming indices. float32 consumers have no registers to spare.
  static constexpr int kProducerRegisters = Tile::kIsFloat ? GroupedJob::kProducerRegisters : 72;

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
        swizzled_raster(i - number * tiles_per_part.divisor,
                        ceil_div(uint32_t(job.gemm.m), Tile::kRows), tiles_n, swizzle);
    return {part, number, int32_t(place.m * Tile::kRows), int32_t(place.n * Tile::kColumns),
            larger(ceil_div(int32_t(part.end_row - part.first_row), kBlockK), 1)};
  }

  // TMA loads an operand that has no index, except in a last step that would reach into the
  // next group.
  GPUOPS_DEVICE void produce(const Work& work, Pipeline<Tile>& pipeline, int) const {
    const uint32_t end = work.part.end_row;
    uint32_t k = work.part.first_row;
    RowStream stream(job.picker, k, end);
#pragma unroll 1
    for (int step = 0; step < work.steps; ++step, k += kBlockK) {
      const auto picked = stream.next<kBlockK>(step * kBlockK);
      const auto rows = [&](bool picks) {
        return picks ? picked : ThreadRows<kBlockK>::between(k, end);
      };
      const bool is_whole = k + kBlockK <= end;
      const bool picks_a = job.picker_of(kA).has_index(), picks_b = job.picker_of(kB).has_index();
      const bool loads_a = is_whole && !picks_a, loads_b = is_whole && !picks_b;
#pragma unroll 1
      for (int part = 0; part < Tile::kParts; ++part) {
        const auto stage = pipeline.wait_to_fill();
        if (threadIdx.x == 0) {
          mbarrier_expect_tx(stage.full, (loads_a * Tile::kRows + loads_b * Tile::kColumns) * 128);
          if (loads_a) a.load(stage.a, Tile::kRows, {work.row, int32_t(k), part, 0, 0}, stage.full);
          if (loads_b)
            b.load(stage.b, Tile::kColumns, {work.column, int32_t(k), part, 0, 0}, stage.full);
        }
        if (!loads_a) copy<Tile::kRows>(a_rows, stage.a, rows(picks_a), work.row, part);
        if (!loads_b) copy<Tile::kColumns>(b_rows, stage.b, rows(picks_b), work.column, part);
        cp_async_mbarrier_arrive(stage.full);
      }
    }
  }

  GPUOPS_DEVICE void multiply(const Work& work, Pipeline<Tile>& pipeline, Consumer consumer,
                              Accumulators<Tile>& acc) const {
    MainLoop<Tile, false, false, true>{pipeline, consumer}.multiply(acc, work.steps);
  }

  GPUOPS_DEVICE OutputTile output_tile(const Work& work) const {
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
            int32_t(work.part.group),
            0,
            is_partial,
            needs_repair};
  }

 private:
  // float32 has no registers for several boxes at once.
  template <int Lines>
  static GPUOPS_DEVICE void copy(const RowCopier& from, uint32_t to, ThreadRows<kBlockK> rows,
                                 int first, int part) {
    constexpr int kBoxes = Tile::kIsFloat ? 1 : Lines / 64;
#pragma unroll 1
    for (int line = 0; line < Lines; line += 64 * kBoxes)
      from.copy<kBoxes>(to + line * 128, rows, first + line, part);
  }
};

}  // namespace

void sum_group_outer_products(const GroupedLaunch& launch) { launch_plain<OuterJob>(launch); }

}  // namespace gpuops::kernels::sm90
