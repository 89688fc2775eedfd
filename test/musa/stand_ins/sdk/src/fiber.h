// Stacks that take turns on one thread. ucontext would cost a system call for each switch.
#pragma once

#include <cstddef>

namespace emulator {

constexpr int kMaxThreads = 1024;

class Fiber {
 public:
  // Fiber `number`, set to enter `body` when it is next resumed. `body` must never return.
  static Fiber& restarted(size_t number, void (*body)());

  // Tells AddressSanitizer, if it is there, that no fiber will return from its calls.
  static void forget_frames();

  void resume();
  void suspend();

 private:
  void* stack_pointer_;
  void* resumer_;
};

}  // namespace emulator
