#include "fiber.h"

extern "C" {
__attribute__((weak, visibility("default"))) void __asan_unpoison_memory_region(
    const volatile void*, size_t);
__attribute__((visibility("hidden"))) void switch_stacks(void** save, void* load);
}

// The System V convention for x86-64 has a callee keep these six registers.
asm(R"(
  .pushsection .text
  .type switch_stacks, @function
switch_stacks:
  push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx
  ret
  .popsection
)");

namespace emulator {
namespace {

constexpr int kSavedRegisters = 6;
// Room for a sanitizer's report. The odd part keeps the stacks' tops in different cache sets.
constexpr size_t kStackBytes = (128 << 10) + 320;

Fiber fibers[kMaxThreads];
alignas(16) char stacks[kMaxThreads][kStackBytes];

}  // namespace

Fiber& Fiber::restarted(size_t number, void (*body)()) {
  void** const top = reinterpret_cast<void**>(stacks[number] + kStackBytes);
  top[-1] = nullptr;  // the return address of `body`, where a backtrace ends
  top[-2] = reinterpret_cast<void*>(body);
  fibers[number].stack_pointer_ = top - 2 - kSavedRegisters;
  return fibers[number];
}

void Fiber::forget_frames() {
  if (__asan_unpoison_memory_region) __asan_unpoison_memory_region(stacks, sizeof(stacks));
}

void Fiber::resume() { switch_stacks(&resumer_, stack_pointer_); }

void Fiber::suspend() { switch_stacks(&stack_pointer_, resumer_); }

}  // namespace emulator
