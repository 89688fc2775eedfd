// Kernels with one mistake each, which the emulator must catch, and their correct twins.
#include "kernels/common/vendor.h"

namespace {

using gpuops::kernels::launch;

constexpr int kThreads = 64;

__global__ void reverse(int* data, bool waits) {
  __shared__ int held[kThreads];
  held[threadIdx.x] = data[threadIdx.x];
  if (waits) __syncthreads();
  data[threadIdx.x] = held[kThreads - 1 - threadIdx.x];
}

// Without its barrier, this is still right whenever thread 0 happens to run first.
__global__ void broadcast(int* data, bool waits) {
  __shared__ int first;
  if (threadIdx.x == 0) first = data[0];
  if (waits) __syncthreads();
  data[threadIdx.x] = first;
}

__global__ void leave_early(int*, int stayers) {
  if (threadIdx.x < stayers) __syncthreads();
}

__global__ void spin(volatile int* data) {
  while (data[0] == 0) continue;
}

__global__ void write_at(int* data, int at) { data[at] = 1; }

__global__ void read_at(int* data, int at) { data[0] = data[at]; }

__global__ void write_at_byte(int* data, int at) {
  *reinterpret_cast<int*>(reinterpret_cast<char*>(data) + at) = 1;
}

template <int Bytes>
__device__ void pass_through_shared(int* data) {
  __shared__ int held[Bytes / sizeof(int)];
  held[threadIdx.x] = data[threadIdx.x];
  __syncthreads();
  data[threadIdx.x] = held[kThreads - 1 - threadIdx.x];
}

template <int Bytes>
__global__ void share(int* data) {
  pass_through_shared<Bytes - 1024>(data);
  pass_through_shared<1024>(data);
}

template <int Bytes>
struct Arguments {
  int* data;
  char rest[Bytes - sizeof(int*)];
};

template <int Bytes>
__global__ void take(Arguments<Bytes> arguments) {
  arguments.data[0] = Bytes;
}

void start(const std::string& name, int* data, int value) {
  const auto run = [&](auto kernel, const auto&... arguments) {
    launch(kernel, 1, kThreads, nullptr, arguments...);
  };
  if (name == "reverse") return run(reverse, data, value != 0);
  if (name == "broadcast") return run(broadcast, data, value != 0);
  if (name == "leave_early") return run(leave_early, data, value);
  if (name == "spin") return run(spin, data);
  if (name == "write_at") return run(write_at, data, value);
  if (name == "read_at") return run(read_at, data, value);
  if (name == "write_at_byte") return run(write_at_byte, data, value);
  if (name == "shared") return run(value > 28672 ? share<28676> : share<28672>, data);
  if (name == "arguments" && value < 3072) return run(take<3064>, Arguments<3064>{data, {}});
  if (name == "arguments") return run(take<3072>, Arguments<3072>{data, {}});
  if (name == "threads") return launch(write_at, 1, value, nullptr, data, 0);
  if (name == "blocks") return launch(write_at, value, 1, nullptr, data, 0);
  if (name == "stream_of") return launch(write_at, 1, 1, emulator::stream_of(value, 1), data, 0);
  throw std::invalid_argument(name);
}

}  // namespace

// Returns the error, or null.
extern "C" const char* start_kernel(const char* name, int* data, int value) {
  static std::string message;
  try {
    start(name, data, value);
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}
