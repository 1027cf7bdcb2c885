#include "bench/tune.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "support/fail.hpp"

namespace matmux::bench {
namespace {

constexpr std::size_t kFinalists = 4;
constexpr std::int64_t kFewestRowsAtPowerLimit = 512;
constexpr double kHopeless = 1.6;  // times the best estimate

void time_and_rank(const Workload& workload, std::span<Measurement> measurements, int rounds,
                   double seconds) {
  std::vector<Contender> contenders;
  for (const Measurement& measurement : measurements) {
    const Options options{.constant_b = true, .config = measurement.candidate.config};
    contenders.push_back(workload.record(our_product(workload.context(), options), Side::ours));
  }
  const std::vector<double> times = race(contenders, rounds, seconds);
  for (std::size_t i = 0; i < measurements.size(); ++i) measurements[i].us = times[i];
  std::ranges::stable_sort(measurements, {}, &Measurement::us);

  // The cost model breaks ties. At the power limit those are wide: contenders that take turns share one
  // clock, so the times hide which of them would keep it higher, and the model counts that.
  const double tie_us =
      measurements.front().us * (workload.problem().m >= kFewestRowsAtPowerLimit ? 1.015 : 1.005);
  const auto slower = std::ranges::find_if(measurements, [&](const Measurement& m) { return m.us > tie_us; });
  std::ranges::stable_sort(measurements.begin(), slower, {},
                           [](const Measurement& m) { return m.candidate.estimated_us; });
}

/// A time at one M speaks for smaller ones, but not for those below half of it or another measured one. The
/// smallest tile holds 8 rows, and from 8192 on the best config no longer changes.
TuningRow row_for(const Problem& p, std::int64_t previous_m, const Measurement& winner,
                  const Context& context) {
  return {.device = context.device().name,
          .compiler = context.compiler(),
          .dtype = TuningRow::kind_of(p.a.type, p.block_scaled()),
          .n = p.n,
          .k = p.k,
          .m_min = std::max(previous_m, p.m <= 8 ? 0 : p.m / 2) + 1,
          .m_max = p.m >= 8192 ? kMaxExtent : p.m,
          .config = name_of(winner.candidate.config),
          .microseconds = winner.us};
}

/// Checks and times the cost model's best `shortlist` candidates.
Search search(const Workload& workload, std::size_t shortlist) {
  const Context& context = workload.context();
  std::vector<Candidate> candidates = plan(workload.problem(), context.device(), TuningTable{}).candidates;
  const double cutoff_us = candidates.front().estimated_us * kHopeless;
  std::erase_if(candidates,
                [&](const Candidate& c) { return !c.refusal.empty() || c.estimated_us > cutoff_us; });
  candidates.resize(std::min(candidates.size(), shortlist));

  std::vector<Problem> forced(candidates.size(), workload.problem());
  for (std::size_t i = 0; i < candidates.size(); ++i) forced[i].config = candidates[i].config;
  context.prepare(forced);

  Search found;
  for (const Candidate& candidate : candidates) {
    if (const auto fault = workload.check(our_product(context, {.config = candidate.config}))) {
      found.faults.push_back(fmt::format("{}: {}", name_of(candidate.config), *fault));
    } else {
      found.measurements.push_back({candidate});
    }
  }
  if (found.measurements.empty()) return found;

  // One heat, and then a longer final, since the best of many single times is partly the luckiest.
  const std::span<Measurement> all(found.measurements);
  time_and_rank(workload, all, 1, 0);
  const auto finalists = all.first(std::min(all.size(), kFinalists));
  const auto estimate = [](const Measurement& m) { return m.candidate.estimated_us; };
  // The cost model's own choice is always in it.
  if (const auto own = std::ranges::min_element(all, {}, estimate);
      own - all.begin() >= std::ssize(finalists))
    std::swap(*own, finalists.back());
  time_and_rank(workload, finalists, 5, 0.02);
  found.regret =
      std::ranges::min(finalists, {}, estimate).us / std::ranges::min(finalists, {}, &Measurement::us).us;
  return found;
}

}  // namespace

void tune(const Context& context, std::span<const Problem> problems, std::size_t shortlist,
          const std::filesystem::path& table, const TuningProgress& progress) {
  // A file that is not a table is refused now, and not after the first search.
  if (std::error_code error; std::filesystem::exists(table, error)) TuningTable::load(table);
  if (problems.empty()) return;
  Pool pool(context, problems.front().a.type);
  for (std::size_t i = 0; i < problems.size(); ++i) {
    const Problem& p = problems[i];
    const Search found = search(Workload(pool, p), shortlist);
    if (found.measurements.empty()) {
      fail(ErrorKind::device, "no config gave the right result at {}: {}", describe(p),
           fmt::join(found.faults, "; "));
    }
    const bool same_shape =
        i > 0 && problems[i - 1].n == p.n && problems[i - 1].k == p.k && problems[i - 1].m < p.m;
    const TuningRow row = row_for(p, same_shape ? problems[i - 1].m : 0, found.measurements.front(), context);
    if (!table.empty()) TuningTable::record(table, row);
    progress(i, found, row);
  }
}

}  // namespace matmux::bench
