#include <omp.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <thread>

#include "support/file.hpp"
#include "support/parallel.hpp"
#include "tests/fixtures.hpp"

namespace matmux::test {
namespace {

/// Whether `task` returns true in a forked child. One that hangs is ended by an alarm.
template <class Task>
bool holds_in_a_child(const Task& task) {
  const pid_t child = ::fork();
  if (child == 0) {
    ::alarm(30);
    std::_Exit(task() ? 0 : 1);
  }
  int status = -1;
  ::waitpid(child, &status, 0);
  return status == 0;
}

bool multiplies(const Context& context, int m, int n, int k) {
  const float one = 1;
  std::vector<float> c(std::size_t(m) * n);
  matmul(view(c.data(), m, n), {&one, DType::f32, m, k, 0, 0}, {&one, DType::f32, k, n, 0, 0}, context);
  return c.back() == float(k);
}

TEST(Fork, WhileOtherThreadsPlanNewShapes) {
  const Context context({.device = "cpu"});
  const auto keep_planning = [&](const std::stop_token& stop, int n) {
    for (int i = 0; !stop.stop_requested(); ++i) EXPECT_TRUE(multiplies(context, 1 + i % 97, n, 1 + i % 101));
  };
  const std::jthread first(keep_planning, 1);
  const std::jthread second(keep_planning, 2);
  for (int i = 0; i < 200; ++i) ASSERT_TRUE(holds_in_a_child([&] { return multiplies(context, 1, 3, 1); }));
}

TEST(Fork, AfterTheProgramHasUsedOpenMp) {
  std::atomic<int> threads = 0;
#pragma omp parallel num_threads(2)
  ++threads;
  ASSERT_EQ(threads, 2);
  EXPECT_TRUE(holds_in_a_child([] { return multiplies(Context({.device = "cpu"}), 256, 512, 256); }));
}

TEST(Fork, AChildDoesNotKeepATablesLock) {
  const TemporaryDirectory directory;
  std::optional<DirectoryLock> lock(std::in_place, directory.path() / "table.csv");
  EXPECT_TRUE(holds_in_a_child([&] {
    // The grandchild stands for a worker that was forked while a row was being saved, and lives on.
    const pid_t worker = ::fork();
    if (worker == 0) std::_Exit(static_cast<int>(::sleep(60)));
    lock.reset();
    lock.emplace(directory.path() / "table.csv");
    return ::kill(worker, SIGKILL) == 0;
  }));
}

TEST(SetUp, UsesEveryCoreAtOnce) {
  // Each task waits for all the others to start, so with fewer threads the alarm would ring.
  EXPECT_TRUE(holds_in_a_child([] {
    omp_set_num_threads(1);
    std::atomic<int> started = 0;
    parallel_set_up(usable_cores(), [&](std::int64_t) {
      for (++started; started < usable_cores();) std::this_thread::yield();
    });
    return started == usable_cores();
  }));
}

}  // namespace
}  // namespace matmux::test
