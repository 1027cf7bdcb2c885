#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>

namespace matmux {

/// The cores that this process may run on, whatever OMP_NUM_THREADS says.
int usable_cores();

/// Runs task(0) to task(count - 1) on all cores, and then rethrows the first exception, if any. This is for
/// planning and compiling. It ignores OMP_NUM_THREADS, which engines set to 1 to keep threads from spinning
/// while they serve. Its own threads end before it returns.
void parallel_set_up(std::int64_t count, const std::function<void(std::int64_t)>& task);

namespace detail {

/// Whether this thread might wait for ever for OpenMP threads that were lost in a fork.
bool may_have_lost_openmp_threads();

/// Stands in for OpenMP, with as many threads as that would use.
void parallel_without_openmp(std::int64_t count, const std::function<void(std::int64_t)>& task);

}  // namespace detail

/// Runs task(0) to task(count - 1) on OpenMP's threads, and then rethrows the first exception, if any.
template <class Task>
void parallel_for(std::int64_t count, const Task& task, bool worth_threads = true) {
  if (!worth_threads || count <= 1) {
    for (std::int64_t index = 0; index < count; ++index) task(index);
    return;
  }
  if (detail::may_have_lost_openmp_threads()) return detail::parallel_without_openmp(count, std::cref(task));
  // Few tasks are handed out singly, since they may differ widely in length.
  [[maybe_unused]] const std::int64_t batch = 1 + count / 1024;
  std::exception_ptr failure;
  std::once_flag failed;
#pragma omp parallel for schedule(dynamic, batch)
  for (std::int64_t index = 0; index < count; ++index) {
    try {
      task(index);
    } catch (...) {
      std::call_once(failed, [&] { failure = std::current_exception(); });
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace matmux
