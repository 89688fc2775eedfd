// One named wrapper for each PTX instruction that sm_90 adds.
#pragma once

#include <cuda.h>

#include "kernels/gemm/sm80/ptx.cuh"

namespace gpuops::kernels::sm90 {

using sm80::bar_arrive, sm80::bar_sync;
using sm80::cp_async, sm80::cp_async_whole_if, sm80::cp_async_wait_all;
using sm80::kWarp, sm80::lane, sm80::prefetch_to_l2, sm80::shared_address, sm80::warp_number;

constexpr int kWarpGroup = 128;

// True in one lane, in a way that lets the compiler see that it is only one.
GPUOPS_DEVICE bool elect_sync() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// Registers and clusters.

template <int Count>
GPUOPS_DEVICE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count>
GPUOPS_DEVICE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

GPUOPS_DEVICE uint32_t cluster_rank() {
  uint32_t rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Threads that have exited are not waited for.
GPUOPS_DEVICE void cluster_sync() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// Without waiting for this thread's stores, which takes about a microsecond.
GPUOPS_DEVICE void cluster_sync_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::
                   : "memory");
}

// Barriers in shared memory.

GPUOPS_DEVICE void mbarrier_init(uint32_t barrier, uint32_t arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals));
}

GPUOPS_DEVICE void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

GPUOPS_DEVICE void mbarrier_expect_tx(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// The same place in the shared memory of block `rank` of the cluster.
GPUOPS_DEVICE uint32_t mapa(uint32_t address, uint32_t rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// From an address that mapa() gave.
GPUOPS_DEVICE float4 load_from_cluster(uint32_t address) {
  float4 values;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(values.x), "=f"(values.y), "=f"(values.z), "=f"(values.w)
               : "r"(address)
               : "memory");
  return values;
}

// At a barrier whose address comes from mapa().
GPUOPS_DEVICE void mbarrier_arrive_if(bool condition, uint32_t barrier) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::
          "r"(barrier),
      "r"(int{condition})
      : "memory");
}

GPUOPS_DEVICE void mbarrier_wait(uint32_t barrier, uint32_t parity) {
  uint32_t passed;
  do {
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, "
        "p; }"
        : "=r"(passed)
        : "r"(barrier), "r"(parity)
        : "memory");
  } while (!passed);
}

// TMA. Every tensor map has five dimensions.

struct Coordinates {
  int32_t inner, outer, part, batch_inner, batch_outer;
};

#define GPUOPS_COORDINATES(at) \
  "r"(at.inner), "r"(at.outer), "r"(at.part), "r"(at.batch_inner), "r"(at.batch_outer)

GPUOPS_DEVICE void prefetch_tensormap(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

GPUOPS_DEVICE void tma_load(uint32_t to, const CUtensorMap& map, Coordinates at, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(to),
      "l"(&map), "r"(barrier), GPUOPS_COORDINATES(at)
      : "memory");
}

GPUOPS_DEVICE void tma_prefetch(const CUtensorMap& map, Coordinates at) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map),
               GPUOPS_COORDINATES(at));
}

// Loads the box into the blocks of the cluster whose bits are set, and credits the barrier in each.
GPUOPS_DEVICE void tma_load_multicast(uint32_t to, const CUtensorMap& map, Coordinates at,
                                      uint32_t barrier, uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%3, %4, %5, %6, %7}], [%2], %8;" ::"r"(to),
      "l"(&map), "r"(barrier), GPUOPS_COORDINATES(at), "h"(blocks)
      : "memory");
}

GPUOPS_DEVICE void tma_store(const CUtensorMap& map, Coordinates at, uint32_t from) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5, %6}], [%1];" ::
          "l"(&map),
      "r"(from), GPUOPS_COORDINATES(at)
      : "memory");
}

#undef GPUOPS_COORDINATES

// Contiguous bytes, which need no map.
GPUOPS_DEVICE void bulk_load(uint32_t to, const void* from, uint32_t bytes, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(barrier)
      : "memory");
}

GPUOPS_DEVICE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but the latest Pending groups of stores have read their shared memory.
template <int Pending>
GPUOPS_DEVICE void tma_store_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

// Orders this thread's ordinary accesses to shared memory with TMA and tensor cores.
GPUOPS_DEVICE void fence_proxy_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

GPUOPS_DEVICE void fence_proxy_async_global() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

// Flags between blocks.

GPUOPS_DEVICE void store_release(uint64_t* flag, uint64_t value) {
  asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(flag), "l"(value) : "memory");
}

GPUOPS_DEVICE uint64_t load_acquire(const uint64_t* flag) {
  uint64_t value;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
  return value;
}

// Copies by threads.

// Arrives once this thread's copies so far have landed.
GPUOPS_DEVICE void cp_async_mbarrier_arrive(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

GPUOPS_DEVICE void add_in_l2(float* pair, float first, float second) {
  asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(pair), "f"(first), "f"(second)
               : "memory");
}

// Fragments.

template <int Bytes>
GPUOPS_DEVICE uint32_t load_shared(uint32_t address) {
  uint32_t bits;
  asm volatile("ld.shared.u%2 %0, [%1];" : "=r"(bits) : "r"(address), "n"(8 * Bytes) : "memory");
  return bits;
}

// Stores four 8 x 8 matrices of 16-bit values. Each lane gives the address of one row.
GPUOPS_DEVICE void stmatrix(uint32_t row, const uint32_t (&pairs)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

// Stores two such matrices, each transposed. The first sixteen lanes give the rows' addresses.
GPUOPS_DEVICE void stmatrix_transposed(uint32_t row, uint32_t first, uint32_t second) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(row),
               "r"(first), "r"(second)
               : "memory");
}

// Where 16-byte chunk `chunk` of 128-byte row `row` lies in a tile with the 128-byte swizzle.
GPUOPS_DEVICE uint32_t swizzled(uint32_t row, uint32_t chunk) {
  return row * 128 + (chunk ^ (row % 8)) * 16;
}

}  // namespace gpuops::kernels::sm90
