#include "support/parallel.hpp"

#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <fstream>
#include <string>
#include <system_error>
#include <thread>
#include <vector>

#include "support/fork.hpp"
#include "support/text.hpp"

namespace matmux {
namespace {

/// Linux tells by the flag PF_FORKNOEXEC, in the ninth field of this file. The second is the program's name
/// in brackets, which may hold anything.
bool is_a_fork_without_exec() {
  std::string status;
  std::getline(std::ifstream("/proc/self/stat"), status, '\0');
  const auto fields = split(std::string_view(status).substr(status.rfind(')') + 1), ' ');
  return fields.size() > 7 && (parse_number<unsigned>(fields[7]).value_or(0) & 0x40) != 0;
}

/// GCC's OpenMP keeps a pool of threads for each thread that uses it. After a fork, the child still counts on
/// the parent's pool, also one that PyTorch started. So from the moment that this library is loaded, a thread
/// dismisses its pool before it forks. If the library is first loaded in a child, it is too late for that.
const bool kWasLoadedAfterAFork = [] {
  if (is_a_fork_without_exec()) return true;
  ::pthread_atfork([] { omp_pause_resource_all(omp_pause_soft); }, nullptr, nullptr);
  return false;
}();

void run_on_new_threads(std::int64_t count, int threads, const std::function<void(std::int64_t)>& task) {
  std::atomic<std::int64_t> next = 0;
  std::exception_ptr failure;
  std::once_flag failed;
  const auto work = [&] {
    try {
      for (std::int64_t index = next++; index < count; index = next++) task(index);
    } catch (...) {
      next = count;
      std::call_once(failed, [&] { failure = std::current_exception(); });
    }
  };
  std::vector<std::thread> helpers;
  helpers.reserve(threads);
  try {
    while (std::ssize(helpers) + 1 < std::min<std::int64_t>(threads, count)) helpers.emplace_back(work);
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): those that did start do all the work
  }
  work();
  for (std::thread& helper : helpers) helper.join();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace

int usable_cores() { return omp_get_num_procs(); }

void parallel_set_up(std::int64_t count, const std::function<void(std::int64_t)>& task) {
  run_on_new_threads(count, usable_cores(), [&](std::int64_t index) {
    const DelayForks delay;
    task(index);
  });
}

bool detail::may_have_lost_openmp_threads() { return kWasLoadedAfterAFork; }

void detail::parallel_without_openmp(std::int64_t count, const std::function<void(std::int64_t)>& task) {
  run_on_new_threads(count, omp_get_max_threads(), task);
}

}  // namespace matmux
