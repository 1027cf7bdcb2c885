#include "support/fork.hpp"

#include <pthread.h>

#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <set>

namespace matmux {
namespace {

/// The wait must end, because a thread that delays a fork may itself be waiting for it: a driver that starts
/// up calls pthread_atfork(), which glibc before 2.36 blocks during a fork.
constexpr std::chrono::seconds kLongestDelay{5};

thread_local int delays_of_this_thread = 0;

struct Forks {
  std::mutex mutex;
  std::condition_variable changed;
  int delaying_threads = 0;
  int waiting_forks = 0;
  std::set<std::shared_mutex*> mutexes;
};

/// Never destroyed, since other threads may still run as the process ends.
Forks& forks() {
  static auto& all = *new Forks;
  return all;
}

int own_share() { return delays_of_this_thread > 0 ? 1 : 0; }

void before_fork() {
  Forks& all = forks();
  std::unique_lock lock(all.mutex);
  ++all.waiting_forks;
  all.changed.wait_for(lock, kLongestDelay, [&] { return all.delaying_threads == own_share(); });
  --all.waiting_forks;
  for (std::shared_mutex* mutex : all.mutexes) mutex->lock();
  lock.release();  // it stays locked until the fork is over
}

void after_fork_in_parent() {
  Forks& all = forks();
  for (std::shared_mutex* mutex : all.mutexes) mutex->unlock();
  all.mutex.unlock();
  all.changed.notify_all();
}

/// The locks are made anew, since they still list the parent's threads as their owner and their waiters.
void after_fork_in_child() {
  Forks& all = forks();
  for (std::shared_mutex* mutex : all.mutexes) std::construct_at(mutex);
  std::construct_at(&all.mutex);
  std::construct_at(&all.changed);
  all.delaying_threads = own_share();
  all.waiting_forks = 0;
}

[[maybe_unused]] const int kRegistered =
    ::pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);

}  // namespace

DelayForks::DelayForks() {
  if (delays_of_this_thread++ > 0) return;
  Forks& all = forks();
  std::unique_lock lock(all.mutex);
  all.changed.wait(lock, [&] { return all.waiting_forks == 0; });  // or busy threads could starve a fork
  ++all.delaying_threads;
}

DelayForks::~DelayForks() {
  if (--delays_of_this_thread > 0) return;
  Forks& all = forks();
  const std::lock_guard lock(all.mutex);
  --all.delaying_threads;
  all.changed.notify_all();
}

ForkSafeMutex::ForkSafeMutex() {
  const std::lock_guard registering(forks().mutex);
  forks().mutexes.insert(this);
}

ForkSafeMutex::~ForkSafeMutex() {
  const std::lock_guard registering(forks().mutex);
  forks().mutexes.erase(this);
}

}  // namespace matmux
