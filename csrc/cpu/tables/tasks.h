// What the work on many tables shares.
#pragma once

#include <atomic>

#include "cpu/cpu.h"

namespace gpuops::cpu {

// Tables differ widely in their work, so each thread takes the next task when it is free.
template <class Work>
void for_each_task(int64_t count, bool is_parallel, Work work) {
  std::atomic<int64_t> next = 0;
  parallel_for(is_parallel ? smaller(count, thread_count()) : 1, 1, [&](int64_t, int64_t) {
    for (int64_t task; (task = next++) < count;) work(task);
  });
}

inline void check_id(const OpName& op, int64_t table, int64_t id, uint32_t rows) {
  if (static_cast<uint64_t>(id) >= rows) raise_bad_id(op, table, id, rows);
}

}  // namespace gpuops::cpu
