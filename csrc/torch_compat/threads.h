// Runs work on PyTorch's own threads.
//
// at::parallel_for is a template that needs -fopenmp. clang may lack that, and where it has it, it
// starts a second runtime that ignores torch.set_num_threads. So this calls the runtime that torch
// has loaded, through the entry that GCC's code uses and every OpenMP runtime offers.
#pragma once

#include <ATen/Parallel.h>

#include <functional>
#include <mutex>

#include "base/integer.h"

#if AT_PARALLEL_OPENMP
extern "C" {
void GOMP_parallel(void (*run)(void*), void* data, unsigned threads, unsigned flags);
int omp_get_num_threads() noexcept;
int omp_get_thread_num() noexcept;
}
#endif

namespace gpuops::cpu {

inline int available_threads() { return at::in_parallel_region() ? 1 : at::get_num_threads(); }

// Calls work(begin, end) on at most `max_shares` equal shares of [0, count), in parallel.
inline void share_among_threads(int64_t count, int64_t max_shares,
                                const std::function<void(int64_t, int64_t)>& work) {
  if (count <= 0) return;
  if (max_shares <= 1 || available_threads() == 1) return work(0, count);
#if AT_PARALLEL_OPENMP
  std::exception_ptr error;
  std::once_flag failed;
  auto run = [&] {
    const int64_t length = ceil_div(count, smaller(max_shares, omp_get_num_threads()));
    const int64_t begin = omp_get_thread_num() * length;
    try {
      if (begin < count) work(begin, smaller(begin + length, count));
    } catch (...) {
      std::call_once(failed, [&] { error = std::current_exception(); });
    }
  };
  // Always the whole team: libgomp ends and restarts threads when its size changes.
  GOMP_parallel([](void* data) { (*static_cast<decltype(run)*>(data))(); }, &run, 0, 0);
  if (error) std::rethrow_exception(error);
#else
  at::parallel_for(0, count, ceil_div(count, max_shares), work);
#endif
}

}  // namespace gpuops::cpu
