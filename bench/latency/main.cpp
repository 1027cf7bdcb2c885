// What a call costs on the host: the first one with an empty kernel cache, and each one after that.
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>

#include "bench/workload.hpp"

namespace {

using namespace matmux;

template <class Action>
double seconds(const Action& action) {
  const auto start = std::chrono::steady_clock::now();
  action();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

int main(int argc, char** argv) try {
  const auto empty_cache =
      std::filesystem::temp_directory_path() / fmt::format("matmux-latency-{}", ::getpid());
  const Context context({.cache_directory = empty_cache});
  const std::int64_t m = argc > 1 ? std::stoll(argv[1]) : 16;
  bench::Pool pool(context, DType::e4m3);
  const bench::Workload workload(pool, Problem::packed(m, 4096, 4096, DType::e4m3, DType::bf16));
  const bench::Operands o = workload.operands(bench::Side::ours, 0);
  const auto call = [&] { matmul(o.c, o.a, o.b, context, o.steps); };

  const double first = seconds([&] {
    call();
    context.synchronize();
  });
  // Batches stay short of the launch queue's depth, so that the host never waits for the device.
  constexpr int batch = 50;
  std::vector<double> later(21);
  for (double& time : later) {
    time = seconds([&] {
      for (int i = 0; i < batch; ++i) call();
    });
    context.synchronize();
  }
  std::sort(later.begin(), later.end());
  std::vector<Problem> every_m;
  for (std::int64_t rows = 1; rows <= 16384; ++rows)
    every_m.push_back(Problem::packed(rows, 6144, 4096, DType::e4m3, DType::bf16));
  fmt::print("every M up to 16384 at (N,K) = (6144,4096): ready in {:.2f} s\n",
             seconds([&] { context.prepare(every_m); }));
  std::filesystem::remove_all(empty_cache);
  fmt::print("{} on {}: first call {:.3f} s, later calls {:.2f} us\n", describe(workload.problem()),
             context.device().name, first, later[later.size() / 2] / batch * 1e6);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
