// What compiled kernels and the stand-in torch_musa ask of the emulator, beyond MUSA's own API.
#pragma once

#include "musa_runtime_api.h"

// A stream is only a label: every launch has finished when it returns.
struct MUstream_st {
  int device, number;
};

#pragma GCC visibility push(default)
namespace emulator {

constexpr int kDevices = 2;

// A variable that `kernel` uses: __shared__, or else __device__.
struct KernelVariable {
  const void* kernel;
  void* address;
  size_t bytes;
  size_t is_shared;
};

struct Launch {
  const void* kernel;
  unsigned blocks;
  int threads;
  musaStream_t stream;
  size_t argument_bytes;
  const KernelVariable *variables, *variables_end;  // of every kernel in the library
  void (*run_thread)(const void* closure);
  const void* closure;
};

void start(const Launch& launch);

// Number 0 is the device's default stream.
musaStream_t stream_of(int device, int number);

// The failure, if any, that has stopped the device. Unlike a synchronisation, it is not counted.
musaError_t device_status();

struct Index {
  unsigned x;
};

extern Index threadIdx, blockIdx, blockDim, gridDim;

void wait_at_barrier(int line);
void trap();

}  // namespace emulator
#pragma GCC visibility pop
