#include "matmux/tune.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <chrono>
#include <optional>

#include "support/fail.hpp"
#include "support/parallel.hpp"
#include "timing/workload.hpp"

namespace matmux {
namespace {

using timing::Workload;

constexpr std::size_t kFinalists = 4;
constexpr std::int64_t kFewestRowsAtPowerLimit = 512;
constexpr double kHopeless = 1.6;  // times the best estimate

double estimate_of(const TimedCandidate& timed) { return timed.candidate.estimated_us; }

void time_and_rank(const Workload& workload, std::span<TimedCandidate> timings, int rounds, double seconds) {
  std::vector<timing::RecordedCalls> contenders;
  for (const TimedCandidate& timed : timings) {
    const Options options{.constant_b = true, .config = timed.candidate.config};
    contenders.push_back(
        workload.record(timing::our_product(workload.context(), options), timing::Side::ours));
  }
  const std::vector<double> times = timing::time_interleaved(contenders, rounds, seconds);
  for (std::size_t i = 0; i < timings.size(); ++i) timings[i].microseconds = times[i];
  std::ranges::stable_sort(timings, {}, &TimedCandidate::microseconds);

  // The cost model breaks ties. Large products run at the GPU's power limit, where interleaved kernels share
  // one clock rate. Their times then hide which would keep the clock higher alone, so more counts as a tie.
  const double tie_us =
      timings.front().microseconds * (workload.problem().m >= kFewestRowsAtPowerLimit ? 1.015 : 1.005);
  const auto slower =
      std::ranges::find_if(timings, [&](const TimedCandidate& timed) { return timed.microseconds > tie_us; });
  std::ranges::stable_sort(timings.begin(), slower, {}, estimate_of);
}

/// A time at one M speaks for smaller ones, but not for those below half of it or another measured one. The
/// smallest tile holds 8 rows, and from 8192 on the best config no longer changes.
TuningRow row_for(const Problem& p, std::span<const Problem> all, const TimedCandidate& winner,
                  const Context& context) {
  const std::string kind = TuningRow::kind_of(p);
  std::int64_t below = p.m <= 8 ? 0 : p.m / 2;
  for (const Problem& other : all) {
    if (other.n == p.n && other.k == p.k && other.m < p.m && TuningRow::kind_of(other) == kind)
      below = std::max(below, other.m);
  }
  return {.device = context.device().name,
          .compiler = context.compiler(),
          .dtype = kind,
          .n = p.n,
          .k = p.k,
          .m_min = below + 1,
          .m_max = p.m >= 8192 ? kMaxExtent : p.m,
          .config = name_of(winner.candidate.config),
          .microseconds = winner.microseconds};
}

/// The cost model's best candidates, with their kernels compiled.
std::vector<Candidate> shortlist_for(const Workload& workload, std::size_t length) {
  const Context& context = workload.context();
  const Problem problem = workload.packed_problem();
  std::vector<Candidate> candidates = plan(problem, context.device(), TuningTable{}).candidates;
  const double cutoff_us = candidates.front().estimated_us * kHopeless;
  std::erase_if(candidates,
                [&](const Candidate& c) { return !c.refusal.empty() || c.estimated_us > cutoff_us; });
  candidates.resize(std::min(candidates.size(), length));

  // One kernel for each core at a time, so that an interrupt waits for no more than one compilation.
  std::vector<Problem> batch;
  for (const Candidate& candidate : candidates) {
    batch.emplace_back(problem).config = candidate.config;
    if (std::ssize(batch) < usable_cores() && &candidate != &candidates.back()) continue;
    workload.interrupt();
    context.prepare(batch);
    batch.clear();
  }
  return candidates;
}

/// All of the result but its row.
TuningResult search(const Workload& workload, std::size_t shortlist) {
  TuningResult found;
  for (const Candidate& candidate : shortlist_for(workload, shortlist)) {
    if (const auto fault =
            workload.check(timing::our_product(workload.context(), {.config = candidate.config}))) {
      found.faults.push_back(fmt::format("{}: {}", name_of(candidate.config), *fault));
    } else {
      found.timings.push_back({candidate});
    }
  }
  if (found.timings.empty()) {
    fail(ErrorKind::device, "tune: no config gave the right result at {}: {}", describe(workload.problem()),
         fmt::join(found.faults, "; "));
  }

  // All are timed once, and the best again for longer, since the best of many single times is partly luck.
  const std::span<TimedCandidate> all(found.timings);
  time_and_rank(workload, all, 1, 0);
  const auto finalists = all.first(std::min(all.size(), kFinalists));
  // The cost model's own choice is always a finalist.
  if (const auto own = std::ranges::min_element(all, {}, estimate_of);
      own - all.begin() >= std::ssize(finalists))
    std::swap(*own, finalists.back());
  time_and_rank(workload, finalists, 5, 0.02);
  found.regret = std::ranges::min(finalists, {}, estimate_of).microseconds /
                 std::ranges::min(finalists, {}, &TimedCandidate::microseconds).microseconds;
  return found;
}

/// Calls `interrupt` rarely, since it may be slow enough to show in a time: Python's takes the interpreter's
/// lock.
std::function<void()> throttled(const std::function<void()>& interrupt) {
  using Clock = std::chrono::steady_clock;
  return [&interrupt, next = Clock::time_point()]() mutable {
    if (!interrupt || Clock::now() < next) return;
    interrupt();
    next = Clock::now() + std::chrono::milliseconds(100);
  };
}

}  // namespace

std::vector<TuningResult> tune(const Context& context, std::span<const Problem> problems,
                               const TuneOptions& options) {
  // Whatever can be refused is refused now, and not after the first search.
  if (options.shortlist == 0) fail(ErrorKind::argument, "tune: the shortlist must be 1 or more, but it is 0");
  for (const Problem& problem : problems) {
    if (problem.hooks != HookForms{})
      fail(ErrorKind::argument, "tune: a problem must have no hooks, but {} has", describe(problem));
  }
  if (std::error_code error; std::filesystem::exists(options.table, error)) TuningTable::load(options.table);

  std::vector<TuningResult> results;
  std::optional<timing::OperandPool> pool;
  for (const Problem& problem : problems) {
    if (!pool || pool->type() != problem.a.type)
      pool.emplace(context, problem.a.type, throttled(options.interrupt));
    TuningResult& found = results.emplace_back(search(Workload(*pool, problem), options.shortlist));
    found.row = row_for(problem, problems, found.timings.front(), context);
    if (!options.table.empty()) TuningTable::record(options.table, found.row);
    if (options.progress) options.progress(results.size() - 1, found);
  }
  return results;
}

}  // namespace matmux
