#include <algorithm>
#include <mutex>
#include <ranges>

#include "api/state.hpp"
#include "plan/groups.hpp"
#include "support/parallel.hpp"

namespace matmux {
namespace {

/// All that decides which kernels a plan needs. Sizes are not among it.
struct KernelKey {
  KernelKey(Problem sized, const Plan& plan) : form(std::move(sized)), spec(plan.spec) {
    form.m = form.n = form.k = form.groups = form.batch = 0;
    form.config = plan.config;
  }

  bool operator==(const KernelKey&) const = default;

  Problem form;
  KernelSpec spec;
};

}  // namespace

void Context::prepare(std::span<const Problem> problems, const Progress& progress) const {
  // Thousands of problems share a few kernels. Planning them first keeps every thread on a different one.
  std::mutex mutex;
  std::vector<KernelKey> seen;
  std::vector<const Problem*> distinct;
  parallel_set_up(std::ssize(problems), [&](std::int64_t index) {
    const Problem& problem = problems[index];
    if (is_empty(problem)) return;
    KernelKey key(problem, plan(problem, device(), tuning()));
    const std::lock_guard lock(mutex);
    if (std::ranges::contains(seen | std::views::reverse, key)) return;
    seen.push_back(std::move(key));
    distinct.push_back(&problem);
  });
  std::size_t done = 0;
  parallel_set_up(std::ssize(distinct), [&](std::int64_t index) {
    state_->launcher(*distinct[index], nullptr);
    const std::lock_guard lock(mutex);
    if (progress) progress(++done, distinct.size());
  });
}

}  // namespace matmux
