// The frame of every tensor-core kernel. One block per SM walks a list of tiles. Its
// first warpgroup loads, and the others multiply and finish, so loads for the next tile overlap the
// end of this one.
//
// A Job says what the tiles are:
//   sharer_bits(), producer_arrivals(), kProducerRegisters, prefetch()
//   kKnowsItsTiles, in which case produce() waits for the kernel ahead
//   work_count(), and work(i), which has `steps`
//   is_producer(warp), produce(work, pipeline, warp)
//   multiply(work, pipeline, consumer, acc), output_tile(work)
//   Store, which is made from the job, and has prepare(tile), finish(acc, tile) and drain()
//
// On a ping-pong tile, every work has the same number of steps.
#pragma once

#include "kernels/gemm/sm80/raster.cuh"
#include "kernels/gemm/sm90/main_loop.cuh"
#include "kernels/gemm/sm90/tile_store.cuh"

namespace gpuops::kernels::sm90 {

using sm80::swizzled_raster, sm80::TilePlace;

// A job with stages of more than one kind overloads this.
template <class Tile, class Job>
GPUOPS_DEVICE Pipeline<Tile> pipeline_of(const Job& job, char* shared, const SharedLayout& layout) {
  return {shared, layout, 1u << job.sharer_bits()};
}

template <class Tile, class Job>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kBlocksAtOnce)
    persistent_kernel(const __grid_constant__ Job job,
                      const __grid_constant__ SharedLayout layout) {
  extern __shared__ __align__(1024) char shared[];
  // Several consumers need more than an even share of the registers.
  constexpr int kWarpGroups = Tile::kThreads / kWarpGroup,
                kShare = 512 / Tile::kBlocksAtOnce / kWarpGroups / 8 * 8;
  constexpr int kConsumerRegisters =
      (kShare * kWarpGroups - Job::kProducerRegisters) / (kWarpGroups - 1) / 8 * 8;
  constexpr bool kMovesRegisters = kWarpGroups > 2;
  static_assert(Job::kProducerRegisters % 8 == 0, "setmaxnreg moves eight at a time");
  const int warp = warp_number();
  const uint32_t first = blockIdx.x >> job.sharer_bits(), stride = gridDim.x >> job.sharer_bits();

  if (warp == 1 && elect_sync()) job.prefetch();
  auto pipeline = pipeline_of<Tile>(job, shared, layout);
  pipeline.set_up(job.producer_arrivals());
  // A job that knows its tiles beforehand finds its first one, and only then waits.
  if constexpr (!Job::kKnowsItsTiles) pdl_wait();

  if (warp < kProducerWarps) {
    if constexpr (kMovesRegisters) setmaxnreg_dec<Job::kProducerRegisters>();
    if (job.is_producer(warp)) {
      for (uint32_t i = first, count = job.work_count(); i < count; i += stride)
        job.produce(job.work(i), pipeline, warp);
      cp_async_wait_all();
      pipeline.wait_for_sharers();
    }
  } else {
    if constexpr (kMovesRegisters) setmaxnreg_inc<kConsumerRegisters>();
    const int consumer_warp = warp - kProducerWarps, warpgroup = consumer_warp / 4;
    typename Job::Store store(job, shared + layout.buffers_at, consumer_warp);
    constexpr uint32_t kTurns = Tile::kIsPingPong ? 2 : 1;
    // The count is read anew for each tile, which spares a register.
    for (uint32_t i = first + warpgroup % kTurns * stride; i < job.work_count();
         i += kTurns * stride) {
      const auto work = job.work(i);
      const OutputTile output_tile = job.output_tile(work);
      if (Job::kKnowsItsTiles && i < kTurns * stride) pdl_wait();
      store.prepare(output_tile);
      if (Tile::kIsPingPong && i != first) pipeline.take_over(warpgroup, work.steps);
      Accumulators<Tile> acc;
      job.multiply(
          work, pipeline,
          Consumer{uint32_t(warpgroup), Tile::kIsPingPong && i + stride < job.work_count()}, acc);
      store.finish(acc, output_tile);
    }
    store.drain();
  }
}

template <class Tile, class Job>
void launch_persistent(const Job& job, const SharedLayout& layout, int blocks, int cluster,
                       Stream stream) {
  allow_all_shared_memory<persistent_kernel<Tile, Job>>();
  launch_pdl(persistent_kernel<Tile, Job>, {blocks, Tile::kThreads, int(layout.bytes), cluster},
             stream, job, layout);
}

}  // namespace gpuops::kernels::sm90
