// The kernel language for a plain C++ compiler. It has only what every MUSA card has, so a kernel
// that uses a shuffle or the warp size does not compile.
#pragma once

#include <math.h>

#include <tuple>
#include <utility>

#include "emulator.h"

#define __host__
#define __device__
#define __global__
#define __shared__ static  // one block runs at a time
#define __launch_bounds__(...)
#define __forceinline__ inline __attribute__((always_inline))
#define __noinline__
#define __syncthreads() emulator::wait_at_barrier(__LINE__)
#define __trap() emulator::trap()

using emulator::blockDim;
using emulator::blockIdx;
using emulator::gridDim;
using emulator::threadIdx;

// Threads give way to each other only at barriers.
inline int atomicExch(int* address, int value) { return std::exchange(*address, value); }

inline unsigned atomicAdd(unsigned* address, unsigned value) {
  return std::exchange(*address, *address + value);
}

inline unsigned atomicOr(unsigned* address, unsigned value) {
  return std::exchange(*address, *address | value);
}

inline unsigned atomicMin(unsigned* address, unsigned value) {
  return std::exchange(*address, value < *address ? value : *address);
}

inline unsigned atomicMax(unsigned* address, unsigned value) {
  return std::exchange(*address, value > *address ? value : *address);
}

template <class Word>
Word atomicCAS(Word* address, Word expected, Word value) {
  return std::exchange(*address, *address == expected ? value : *address);
}

// The ends of the table that mcc writes into each library, as the linker names them.
extern "C" __attribute__((visibility("hidden")))
const emulator::KernelVariable __start_kernel_variables[],
    __stop_kernel_variables[];

namespace emulator {

template <class... Parameters>
auto starter(void (*kernel)(Parameters...), unsigned blocks, int threads, musaStream_t stream) {
  return [=](const Parameters&... arguments) {
    const auto call = [&] { kernel(arguments...); };
    start({reinterpret_cast<const void*>(kernel), blocks, threads, stream,
           sizeof(std::tuple<Parameters...>), __start_kernel_variables, __stop_kernel_variables,
           [](const void* closure) { (*static_cast<decltype(call)*>(closure))(); }, &call});
  };
}

}  // namespace emulator

#define GPUOPS_START_KERNEL emulator::starter
