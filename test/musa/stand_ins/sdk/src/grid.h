// Runs the threads of a kernel. Callers hold the runtime's lock.
#pragma once

#include <string>
#include <vector>

#include "emulator.h"

namespace emulator {

struct Outcome {
  enum { kFinished, kTrapped, kFaulted } kind = kFinished;
  std::string message;
};

// `shared` is filled with poison before each block.
Outcome run_grid(const Launch& launch, const std::vector<KernelVariable>& shared);

// Decides the order in which the blocks and threads of later kernels run.
void seed_order(unsigned seed);

// How long a kernel may run before it is taken to hang.
void set_patience(long seconds);

}  // namespace emulator
