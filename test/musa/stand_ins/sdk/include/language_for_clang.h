// The kernel language as clang's CUDA front end knows it, which tells host code from device code.
// It declares only what every MUSA card has, and nothing is ever linked against it.
#pragma once

#define __host__ __attribute__((host))
#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __launch_bounds__(...) __attribute__((launch_bounds(__VA_ARGS__)))
#define __forceinline__ inline __attribute__((always_inline))
#define __noinline__

#include <__clang_cuda_builtin_vars.h>
#include <stdlib.h>

struct dim3 {
  unsigned x, y, z;
  __host__ __device__ dim3(unsigned x, unsigned y = 1, unsigned z = 1);
};

extern "C" {
// clang calls one or the other for <<<...>>>, depending on the toolkit that it finds.
int cudaConfigureCall(dim3 blocks, dim3 threads, size_t shared, musaStream_t stream);
int __cudaPushCallConfiguration(dim3 blocks, dim3 threads, size_t shared, musaStream_t stream);

__device__ int printf(const char* format, ...);
__device__ void* malloc(size_t bytes);
__device__ void free(void* pointer);
__device__ double exp2(double x);
__device__ float exp2f(float x);
__device__ float fabsf(float x);
__device__ float logf(float x);
__device__ float log1pf(float x);
__device__ double log(double x);
__device__ float tanhf(float x);
__device__ double tanh(double x);
__device__ float sqrtf(float x);
__device__ double sqrt(double x);
__device__ double erfc(double x);
}

__device__ void __trap();
__device__ int atomicExch(int* address, int value);
__device__ unsigned atomicAdd(unsigned* address, unsigned value);
__device__ unsigned atomicOr(unsigned* address, unsigned value);
__device__ unsigned atomicMin(unsigned* address, unsigned value);
__device__ unsigned atomicMax(unsigned* address, unsigned value);
__device__ unsigned atomicCAS(unsigned* address, unsigned expected, unsigned value);
__device__ unsigned long long atomicCAS(unsigned long long* address, unsigned long long expected,
                                        unsigned long long value);
