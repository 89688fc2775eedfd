// The part of MUSA's host API that the package and the stand-in torch_musa call.
#pragma once

#include <cstddef>

enum musaError_t {
  musaSuccess,
  musaErrorMemoryAllocation,
  musaErrorInvalidDevice,
  musaErrorInvalidConfiguration,
  musaErrorLaunchFailure,
};

using musaStream_t = struct MUstream_st*;

struct musaDeviceProp {
  int multiProcessorCount;
  int major, minor;
};

#pragma GCC visibility push(default)
extern "C" {
musaError_t musaGetLastError();
const char* musaGetErrorString(musaError_t error);
musaError_t musaGetDeviceCount(int* count);
musaError_t musaGetDeviceProperties(musaDeviceProp* properties, int device);
musaError_t musaGetDevice(int* device);
musaError_t musaSetDevice(int device);
musaError_t musaStreamCreate(musaStream_t* stream);
musaError_t musaMalloc(void** pointer, size_t bytes);
musaError_t musaFree(void* pointer);
musaError_t musaDeviceSynchronize();
}
#pragma GCC visibility pop
