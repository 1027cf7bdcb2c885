// A wave runs alone from one barrier to the next, and blocks take their waves in opposite orders by turns. So
// a missing barrier gives a wrong result, as does a read of LDS that was never written.
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <mutex>

#include "tests/cdna/model/model.hpp"

namespace model {

Position position;

namespace {

constexpr unsigned kMostThreads = 1024;
constexpr std::size_t kStackBytes = std::size_t{256} << 10;

enum class Stop { multiply, permute, barrier, end };

using Context = void* [5];

/// A fibre, which runs one kernel after another.
struct Lane {
  Context context;
  std::unique_ptr<char[]> stack;
  Stop stop;
  const Instruction* instruction;
  int source, value, received;
};

Context scheduler;
Lane lanes[kMostThreads];
Operands operands[kMostThreads];
const Entry* kernel;
void* const* kernel_arguments;

[[noreturn]] void fault(const char* what) {
  std::fprintf(stderr, "the CDNA model, in block %u: %s\n", position.block, what);
  std::abort();
}

// swapcontext() would make a system call at every switch.
[[gnu::noipa]] void resume(Context to) { __builtin_longjmp(to, 1); }
[[gnu::noipa]] void transfer(Context from, Context to) {
  if (__builtin_setjmp(from) == 0) resume(to);
}

/// Hands over to the wave's next lane, or after its last to the scheduler.
void stop_at(Stop stop) {
  Lane& lane = lanes[position.thread++];
  lane.stop = stop;
  const bool is_last = position.thread % kLanes == 0 || position.thread == position.threads;
  transfer(lane.context, is_last ? scheduler : lanes[position.thread].context);
}

void live() {
  transfer(lanes[position.thread].context, scheduler);
  while (true) {
    kernel->run(kernel_arguments);
    stop_at(Stop::end);
  }
}

[[gnu::noipa]] void start(unsigned thread) {
  // Stacks a power of two apart would all share a few sets of the cache.
  const std::size_t bytes = kStackBytes + std::size_t{thread} % kLanes * 64;
  lanes[thread].stack = std::make_unique_for_overwrite<char[]>(bytes);
  position.thread = thread;
  ucontext_t context;
  ::getcontext(&context);
  context.uc_stack = {.ss_sp = lanes[thread].stack.get(), .ss_flags = 0, .ss_size = bytes};
  ::makecontext(&context, live, 0);
  if (__builtin_setjmp(scheduler) == 0) ::setcontext(&context);
}

/// To its next barrier, or to its end.
Stop run_wave(unsigned first) {
  Lane* const begin = lanes + first;
  Lane* const end = lanes + std::min(first + kLanes, position.threads);
  while (true) {
    position.thread = first;
    transfer(scheduler, begin->context);
    const auto agrees = [&](const Lane& lane) {
      return lane.stop == begin->stop &&
             (lane.stop != Stop::multiply || lane.instruction == begin->instruction);
    };
    if (!std::all_of(begin, end, agrees)) fault("a wave's lanes have parted");
    if (begin->stop == Stop::multiply) {
      if (end - begin != kLanes) fault("a matrix instruction needs a whole wave");
      execute(*begin->instruction, operands + first);
    } else if (begin->stop == Stop::permute) {
      for (Lane* lane = begin; lane != end; ++lane)
        lane->received = lane->source < end - begin ? begin[lane->source].value : 0;
    } else {
      return begin->stop;
    }
  }
}

void run_block() {
  std::fill(kernel->lds_begin, kernel->lds_end, '\xff');
  const unsigned waves = (position.threads + kLanes - 1) / kLanes;
  for (unsigned ended = 0; ended < waves;) {
    for (unsigned turn = 0; turn < waves; ++turn)
      ended += run_wave((position.block % 2 == 0 ? turn : waves - 1 - turn) * kLanes) == Stop::end ? 1 : 0;
    if (ended % waves != 0) fault("some waves ended while others wait at a barrier");
  }
}

}  // namespace

void multiply(const Instruction& instruction, const void* a, const void* b, void* sums, int a_extra,
              int b_scale) {
  lanes[position.thread].instruction = &instruction;
  operands[position.thread] = {a, b, sums, a_extra, b_scale};
  stop_at(Stop::multiply);
}

int permute(int byte_of_lane, int value) {
  Lane& lane = lanes[position.thread];
  lane.source = byte_of_lane / 4 % kLanes;
  lane.value = value;
  stop_at(Stop::permute);
  return lane.received;
}

void barrier() { stop_at(Stop::barrier); }

void run_grid(const Entry& entry, void* const* arguments, unsigned blocks, unsigned threads) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (threads > kMostThreads) fault("a block has at most 1024 threads");
  for (unsigned thread = 0; thread < threads; ++thread) {
    if (!lanes[thread].stack) start(thread);
  }
  kernel = &entry;
  kernel_arguments = arguments;
  for (position = {0, 0, threads, blocks}; position.block < blocks; ++position.block) run_block();
}

}  // namespace model
