// The frame of every tensor-core kernel. One block per multiprocessor walks a list of tiles. Its
// first warpgroup loads, and the others multiply and finish, so loads for the next tile overlap the
// end of this one.
//
// A Job says what the tiles are:
//   cluster(), producer_arrivals(), kProducerRegisters, prefetch()
//   work_count(), and work(i), which has `steps`
//   is_producer(warp), produce(work, ring)
//   sum(work, ring, slab, sums), destination(work)
#pragma once

#include "kernels/gemm/sm90/main_loop.cuh"
#include "kernels/gemm/sm90/tile_store.cuh"

namespace gpuops::kernels::hopper {

struct TilePlace {
  uint32_t down, across;
};

// Tiles go down a band of rows before they go across, so the tiles in flight form a patch whose
// operands stay in the second-level cache. `band` is a power of two.
GPUOPS_DEVICE TilePlace place_in_bands(uint32_t tile, uint32_t down, FastDivider across,
                                       uint32_t band) {
  const uint32_t first = across.divide(tile) & -band, height = smaller(band, down - first);
  const uint32_t within = tile - first * across.divisor;
  return {first + within % height, within / height};
}

template <class Tile, class Job>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kBlocksAtOnce)
    persistent_kernel(const __grid_constant__ Job job, uint32_t stages) {
  extern __shared__ __align__(1024) char shared[];
  // Two consumers need more registers than an even share of the 504 that three warpgroups have.
  constexpr bool kMovesRegisters = Tile::kThreads == 3 * kWarpGroup;
  const int warp = warp_number();
  const uint32_t cluster_bits = job.cluster() / 2;
  const uint32_t first = blockIdx.x >> cluster_bits, stride = gridDim.x >> cluster_bits;

  if (warp == 1 && is_elected()) job.prefetch();
  Ring<Tile> ring(shared, stages, job.cluster());
  ring.set_up(job.producer_arrivals());
  take_turn();
  const uint32_t count = job.work_count();

  if (warp < kProducerWarps) {
    if constexpr (kMovesRegisters) give_up_registers<Job::kProducerRegisters>();
    if (job.is_producer(warp)) {
      for (uint32_t i = first; i < count; i += stride) job.produce(job.work(i), ring);
      wait_for_copies();
      ring.wait_for_partner();
    }
  } else {
    if constexpr (kMovesRegisters) take_registers<(504 - Job::kProducerRegisters) / 16 * 8>();
    const int consumer_warp = warp - kProducerWarps;
    Epilogue<Tile> epilogue(shared, consumer_warp);
    for (uint32_t i = first; i < count; i += stride) {
      const auto work = job.work(i);
      const Destination destination = job.destination(work);
      epilogue.fetch_bias(destination);
      Sums<Tile::kColumns> sums;
      job.sum(work, ring, consumer_warp / 4, sums);
      epilogue.finish(sums, destination);
    }
    epilogue.drain();
  }
}

template <class Tile, class Job>
void launch_persistent(const Job& job, int blocks, int cluster, int64_t most_fills,
                       const Chip& chip, Stream stream) {
  static_assert(Tile::stages(Tile::kBlocksAtOnce) >= larger(2 * Tile::kPlanes, 3));
  allow_all_shared_memory<persistent_kernel<Tile, Job>>();
  // Shared memory that a short product leaves free lets the next kernel start beside it.
  const int stages = smaller(Tile::stages(ceil_div(blocks, chip.multiprocessors)), most_fills);
  launch_overlapping(persistent_kernel<Tile, Job>,
                     {blocks, Tile::kThreads, Tile::shared_bytes(stages), cluster}, stream, job,
                     stages);
}

}  // namespace gpuops::kernels::hopper
