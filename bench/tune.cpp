#include "bench/tune.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <span>

namespace matmux::bench {
namespace {

constexpr std::size_t kFinalists = 4;
constexpr double kHopeless = 1.6;  // times the best estimate

void time_and_rank(const Workload& workload, std::span<Measurement> measurements, int rounds,
                   double seconds) {
  std::vector<Contender> contenders;
  for (const Measurement& measurement : measurements) {
    const Config& config = measurement.candidate.config;
    for (const Options& options :
         {Options{.pdl = Pdl::off, .config = config}, Options{.constant_b = true, .config = config}}) {
      contenders.push_back(workload.record(our_product(workload.context(), options), Side::ours));
    }
  }
  const std::vector<double> times = race(contenders, rounds, seconds);
  for (std::size_t i = 0; i < measurements.size(); ++i) {
    measurements[i].plain_us = times[2 * i];
    measurements[i].overlapped_us = times[2 * i + 1];
  }
  std::stable_sort(measurements.begin(), measurements.end(),
                   [](const Measurement& x, const Measurement& y) { return x.score_us() < y.score_us(); });
}

}  // namespace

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
  time_and_rank(workload, all.first(std::min(all.size(), kFinalists)), 5, 0.02);
  return found;
}

}  // namespace matmux::bench
