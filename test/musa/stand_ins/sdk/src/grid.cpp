// Blocks run one at a time. A thread runs alone from one barrier to the next, and the order changes
// at every barrier, so a kernel that lacks one reads poison or stale values.
#include "grid.h"

#include <signal.h>
#include <sys/time.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>

#include "fiber.h"
#include "memory.h"

namespace emulator {

Index threadIdx, blockIdx, blockDim, gridDim;

namespace {

struct Waiter {
  Fiber* fiber;
  unsigned thread;
  int line;
};

// A long grid gets its patience anew after this many blocks.
constexpr size_t kBlocksPerAlarm = 1024;

long patience_seconds = 60;
std::minstd_rand chance;
const Launch* current;
Outcome outcome;
Fiber* running;
thread_local bool is_in_kernel;
std::vector<unsigned> unstarted;
std::vector<Waiter> waiting;

// A shuffle alone would seldom put one given thread first or last.
template <class T>
void vary_order(std::vector<T>& items) {
  const unsigned choice = chance() >> 8 & 3;
  if (choice == 1) std::reverse(items.begin(), items.end());
  if (choice > 1) std::shuffle(items.begin(), items.end(), chance);
}

std::string position() {
  return " (block " + std::to_string(blockIdx.x) + ", thread " + std::to_string(threadIdx.x) + ")";
}

void abandon(decltype(Outcome::kind) kind, const std::string& message) {
  outcome = {kind, message + position()};
  running->suspend();
}

struct sigaction earlier_actions[NSIG];

void on_fault(int signal, siginfo_t* info, void*) {
  if (!is_in_kernel) {
    sigaction(signal, &earlier_actions[signal], nullptr);
    raise(signal);
    return;
  }
  // mcc compiles a failed check of alignment to an illegal instruction.
  abandon(Outcome::kFaulted, signal == SIGILL   ? "misaligned address"
                             : signal == SIGFPE ? "integer division by zero"
                                                : "illegal access " + describe(info->si_addr));
}

bool catch_faults() {
  struct sigaction action = {};
  action.sa_sigaction = on_fault;
  action.sa_flags = SA_SIGINFO | SA_NODEFER;  // the handler never returns to unblock the signal
  for (int signal : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) {
    sigaction(signal, &action, &earlier_actions[signal]);
  }
  return true;
}

// Unless it is set again in time, SIGVTALRM ends the process. It counts only processor time.
void set_alarm(long seconds) {
  const itimerval alarm{{}, {seconds, 0}};
  setitimer(ITIMER_VIRTUAL, &alarm, nullptr);
}

// One fiber runs thread after thread until one waits, so a kernel without barriers never switches.
void run_unstarted() {
  while (!unstarted.empty()) {
    threadIdx.x = unstarted.back();
    unstarted.pop_back();
    current->run_thread(current->closure);
  }
  running->suspend();
}

bool resume(Fiber& fiber) {
  running = &fiber;
  fiber.resume();
  return outcome.kind == Outcome::kFinished;
}

bool all_wait_together() {
  const int line = waiting[0].line;
  const size_t count = std::count_if(waiting.begin(), waiting.end(),
                                     [line](const Waiter& each) { return each.line == line; });
  if (count == blockDim.x) return true;
  outcome = {Outcome::kFaulted, "only " + std::to_string(count) + " of " +
                                    std::to_string(blockDim.x) +
                                    " threads reached the barrier on line " + std::to_string(line)};
  return false;
}

bool run_block() {
  unstarted.resize(blockDim.x);
  std::iota(unstarted.begin(), unstarted.end(), 0);
  vary_order(unstarted);
  waiting.clear();
  while (!unstarted.empty()) {
    if (!resume(Fiber::restarted(waiting.size(), run_unstarted))) return false;
  }
  static std::vector<Waiter> released;
  while (!waiting.empty()) {
    if (!all_wait_together()) return false;
    released.swap(waiting);
    waiting.clear();
    vary_order(released);
    for (const Waiter& waiter : released) {
      threadIdx.x = waiter.thread;
      if (!resume(*waiter.fiber)) return false;
    }
  }
  return true;
}

}  // namespace

void wait_at_barrier(int line) {
  waiting.push_back({running, threadIdx.x, line});
  running->suspend();
}

void trap() { abandon(Outcome::kTrapped, "a kernel trapped"); }

void seed_order(unsigned seed) { chance.seed(seed); }

void set_patience(long seconds) { patience_seconds = seconds; }

Outcome run_grid(const Launch& launch, const std::vector<KernelVariable>& shared) {
  [[maybe_unused]] static const bool catches = catch_faults();
  current = &launch;
  outcome = {};
  gridDim.x = launch.blocks;
  blockDim.x = launch.threads;
  const size_t first = chance() % launch.blocks;
  const bool falls = chance() >> 8 & 1;
  is_in_kernel = true;
  for (size_t i = 0; i < launch.blocks; ++i) {
    if (i % kBlocksPerAlarm == 0) set_alarm(patience_seconds);
    blockIdx.x = (first + (falls ? launch.blocks - i : i)) % launch.blocks;
    for (const KernelVariable& each : shared) std::memset(each.address, kPoison, each.bytes);
    if (run_block()) continue;
    Fiber::forget_frames();
    break;
  }
  is_in_kernel = false;
  set_alarm(0);
  return outcome;
}

}  // namespace emulator
