// The frame of every tensor-core kernel. One block per multiprocessor walks a list of tiles. Its
// first warpgroup loads, and the others multiply and finish, so loads for the next tile overlap the
// end of this one.
//
// A Job says what the tiles are:
//   cluster(), producer_arrivals(), kProducerRegisters, prefetch()
//   work_count(), and work(i), which has `steps`
//   is_producer(), produce(work, ring)
//   sum(work, ring, slab, sums), destination(work)
#pragma once

#include <atomic>

#include "kernels/hopper/dependent_launch.cuh"
#include "kernels/hopper/epilogue.cuh"
#include "kernels/hopper/main_loop.cuh"

namespace gpuops::kernels::hopper {

struct TilePlace {
  uint32_t down, across;
};

// Tiles go down a band of rows before they go across, so the tiles in flight form a patch whose
// operands stay in the second-level cache.
GPUOPS_DEVICE TilePlace place_in_bands(uint32_t tile, uint32_t down, uint32_t across,
                                       uint32_t band) {
  const uint32_t first = tile / (band * across) * band, height = smaller(band, down - first);
  const uint32_t within = tile - first * across;
  return {first + within % height, within / height};
}

template <class Tile, class Job>
__global__ void __launch_bounds__(Tile::kThreads, 1)
    persistent_kernel(const __grid_constant__ Job job) {
  extern __shared__ __align__(1024) char shared[];
  // Two consumers need more registers than an even share of the 504 that three warpgroups have.
  constexpr bool kMovesRegisters = Tile::kThreads == 3 * kWarpGroup;
  const int warp = warp_number();
  const uint32_t cluster_bits = job.cluster() / 2;
  const uint32_t first = blockIdx.x >> cluster_bits, stride = gridDim.x >> cluster_bits;

  if (threadIdx.x == kWarp) job.prefetch();
  Ring<Tile> ring(shared, job.cluster());
  ring.set_up(job.producer_arrivals());
  wait_for_earlier_kernel();
  let_next_kernel_start();
  const uint32_t count = job.work_count();

  if (warp < kWarpGroup / kWarp) {
    if constexpr (kMovesRegisters) give_up_registers<Job::kProducerRegisters>();
    if (job.is_producer()) {
      for (uint32_t i = first; i < count; i += stride) job.produce(job.work(i), ring);
      wait_for_copies();
      ring.wait_for_partner();
    }
  } else {
    if constexpr (kMovesRegisters) take_registers<(504 - Job::kProducerRegisters) / 16 * 8>();
    const int consumer_warp = warp - kWarpGroup / kWarp;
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
void launch_persistent(const Job& job, int blocks, int cluster, Stream stream) {
  // The limit on shared memory is raised once per kernel and device.
  static std::atomic<uint64_t> prepared{0};
  int device = 0;
  check_status(cudaGetDevice(&device));
  const uint64_t bit = device < 64 ? uint64_t{1} << device : 0;
  if (!(prepared.load() & bit)) {
    check_status(cudaFuncSetAttribute(persistent_kernel<Tile, Job>,
                                      cudaFuncAttributeMaxDynamicSharedMemorySize,
                                      Tile::kSharedBytes));
    prepared |= bit;
  }
  launch_dependent(persistent_kernel<Tile, Job>,
                   {blocks, Tile::kThreads, Tile::kSharedBytes, cluster}, stream, job);
}

}  // namespace gpuops::kernels::hopper
