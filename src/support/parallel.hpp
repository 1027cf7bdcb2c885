#pragma once

#include <cstdint>
#include <exception>
#include <mutex>

namespace matmux {

/// Runs task(0) to task(count - 1) on all cores, and then rethrows the first exception, if any.
template <class Task>
void parallel_for(std::int64_t count, const Task& task, bool worth_threads = true) {
  // Few tasks are handed out singly, since they may differ widely in length.
  [[maybe_unused]] const std::int64_t batch = 1 + count / 1024;
  std::exception_ptr failure;
  std::once_flag failed;
#pragma omp parallel for schedule(dynamic, batch) if (worth_threads && count > 1)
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
