#include "matmux/tune.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <chrono>
#include <optional>
#include <ranges>

#include "plan/groups.hpp"
#include "support/fail.hpp"
#include "support/parallel.hpp"
#include "timing/layer_workload.hpp"

namespace matmux {
namespace {

constexpr std::size_t kFinalists = 4;
constexpr std::int64_t kFewestRowsAtPowerLimit = 512;
constexpr double kHopeless = 1.6;  // times the best estimate

/// One product whose configs are compared, with the means to run it under each.
struct Contest {
  const timing::OperandPool& pool;
  Problem problem;
  std::function<std::optional<std::string>(const Config&)> check;
  std::function<timing::RecordedCalls(const Config&)> record;
};

double estimate_of(const TimedCandidate& timed) { return timed.candidate.estimated_us; }

void time_and_rank(const Contest& contest, std::span<TimedCandidate> timings, int rounds, double seconds) {
  std::vector<timing::RecordedCalls> contenders;
  for (const TimedCandidate& timed : timings) contenders.push_back(contest.record(timed.candidate.config));
  const std::vector<double> times = timing::time_interleaved(contenders, rounds, seconds);
  for (auto [timed, us] : std::views::zip(timings, times)) timed.microseconds = us;
  std::ranges::stable_sort(timings, {}, &TimedCandidate::microseconds);

  // The cost model breaks ties. Large products run at the GPU's power limit, where interleaved kernels share
  // one clock rate. Their times then hide which would keep the clock higher alone, so more counts as a tie.
  const double tie_us = timings.front().microseconds *
                        (likely_group_rows(contest.problem) >= kFewestRowsAtPowerLimit ? 1.015 : 1.005);
  const auto slower =
      std::ranges::find_if(timings, [&](const TimedCandidate& timed) { return timed.microseconds > tie_us; });
  std::ranges::stable_sort(timings.begin(), slower, {}, estimate_of);
}

/// A time at one M speaks for smaller ones, but not for those below half of it or another measured one. The
/// smallest tile holds 8 rows, and from 8192 in each group on the best config no longer changes.
TuningRow row_for(const Problem& p, std::span<const Problem> all, const TimedCandidate& winner,
                  const Context& context) {
  const std::string kind = TuningRow::kind_of(p);
  const std::int64_t m = tuned_m(p);
  std::int64_t below = m <= 8 ? 0 : m / 2;
  for (const Problem& other : all) {
    if (other.n == p.n && other.k == p.k && tuned_m(other) < m && TuningRow::kind_of(other) == kind)
      below = std::max(below, tuned_m(other));
  }
  return {.device = context.device().name,
          .compiler = context.compiler(),
          .dtype = kind,
          .n = p.n,
          .k = p.k,
          .m_min = below + 1,
          .m_max = likely_group_rows(p) >= 8192 ? kMaxExtent : m,
          .config = name_of(winner.candidate.config),
          .microseconds = winner.microseconds};
}

/// The cost model's best candidates, with their kernels compiled.
std::vector<Candidate> shortlist_for(const Contest& contest, std::size_t length) {
  const Context& context = contest.pool.context();
  const Problem& problem = contest.problem;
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
    contest.pool.interrupt();
    context.prepare(batch);
    batch.clear();
  }
  return candidates;
}

/// All of the result but its row.
TuningResult search(const Contest& contest, std::size_t shortlist) {
  TuningResult found{};
  found.problem = contest.problem;
  for (const Candidate& candidate : shortlist_for(contest, shortlist)) {
    if (const auto fault = contest.check(candidate.config)) {
      found.faults.push_back(fmt::format("{}: {}", name_of(candidate.config), *fault));
    } else {
      found.timings.push_back({candidate});
    }
  }
  if (found.timings.empty()) {
    fail(ErrorKind::device, "tune: no config gave the right result at {}: {}", describe(contest.problem),
         fmt::join(found.faults, "; "));
  }

  // All are timed once, and the best again for longer, since the best of many single times is partly luck.
  const std::span<TimedCandidate> all(found.timings);
  time_and_rank(contest, all, 1, 0);
  const auto finalists = all.first(std::min(all.size(), kFinalists));
  // The cost model's own choice is always a finalist.
  if (const auto own = std::ranges::min_element(all, {}, estimate_of);
      own - all.begin() >= std::ssize(finalists))
    std::swap(*own, finalists.back());
  time_and_rank(contest, finalists, 5, 0.02);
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

/// One call of tune(), which searches `products` in their order.
class Tuner {
 public:
  /// Whatever can be refused is refused now, and not after the first search.
  Tuner(const Context& context, std::span<const Problem> products, const TuneOptions& options)
      : context_(context), products_(products), options_(options) {
    if (options.shortlist == 0)
      fail(ErrorKind::argument, "tune: the shortlist must be 1 or more, but it is 0");
    for (const Problem& problem : products) {
      if (problem.hooks != HookForms{})
        fail(ErrorKind::argument, "tune: a problem must have no hooks, but {} has", describe(problem));
    }
    if (std::error_code error; std::filesystem::exists(options.table, error))
      TuningTable::load(options.table);
  }

  timing::OperandPool& pool_of(DType type) {
    if (!pool_ || pool_->type() != type) pool_.emplace(context_, type, throttled(options_.interrupt));
    return *pool_;
  }

  /// Searches the next product, and returns its best config.
  Config run(const Contest& contest) {
    const std::size_t index = results_.size();
    TuningResult& found = results_.emplace_back(search(contest, options_.shortlist));
    found.row = row_for(products_[index], products_, found.timings.front(), context_);
    if (!options_.table.empty()) TuningTable::record(options_.table, found.row);
    if (options_.progress) options_.progress(index, found);
    return found.timings.front().candidate.config;
  }

  [[nodiscard]] std::vector<TuningResult> results() && { return std::move(results_); }

 private:
  const Context& context_;
  std::span<const Problem> products_;
  const TuneOptions& options_;
  std::optional<timing::OperandPool> pool_;
  std::vector<TuningResult> results_;
};

}  // namespace

std::vector<TuningResult> tune(const Context& context, std::span<const Problem> problems,
                               const TuneOptions& options) {
  Tuner tuner(context, problems, options);
  for (const Problem& problem : problems) {
    timing::OperandPool& pool = tuner.pool_of(problem.a.type);
    const timing::Workload workload(pool, problem);
    tuner.run({pool, workload.packed_problem(),
               [&](const Config& config) {
                 return workload.check(timing::our_product(context, {.config = config}));
               },
               [&](const Config& config) {
                 return workload.record(timing::our_product(context, {.constant_b = true, .config = config}),
                                        timing::Side::ours);
               }});
  }
  return std::move(tuner).results();
}

std::vector<TuningResult> tune(const Context& context, std::span<const MoeProblem> layers,
                               const TuneOptions& options) {
  std::vector<Problem> products;
  for (const MoeProblem& layer : layers) {
    const MoePlan planned = plan(layer, context.device(), TuningTable{});
    products.insert(products.end(), {planned.gate_up.problem, planned.down.problem});
  }
  Tuner tuner(context, products, options);
  for (const MoeProblem& layer : layers) {
    timing::OperandPool& pool = tuner.pool_of(layer.gate_up.a.type);
    // A longer batch runs in pieces of this size.
    const timing::LayerWorkload workload(pool,
                                         layer.with_tokens(std::min(layer.gate_up.m, layer.most_tokens())));
    const MoePlan planned = plan(workload.packed_problem(), context.device(), context.tuning());
    MoeOptions best{.constant_b = true, .sorts = planned.sorts};
    for (const auto& [product, forced] : {std::pair{&planned.gate_up, &MoeOptions::gate_up_config},
                                          {&planned.down, &MoeOptions::down_config}}) {
      const auto with = [&, member = forced](const Config& config) {
        MoeOptions own = best;
        own.*member = config;
        return own;
      };
      best.*forced = tuner.run({pool, product->problem,
                                [&](const Config& config) { return workload.check(with(config)); },
                                [&](const Config& config) { return workload.record(with(config)); }});
    }
  }
  return std::move(tuner).results();
}

}  // namespace matmux
