#include <algorithm>
#include <cstdio>
#include <map>

#include "cli/report_file.hpp"
#include "cli/sweep.hpp"
#include "plan/groups.hpp"

namespace matmux::cli {

int tune(const Sweep& sweep, const TuneArguments& arguments, const ProblemForm& form,
         const ContextOptions& where) {
  if (arguments.table.empty()) fail(ErrorKind::argument, "the table's path is empty");
  ReportFile log(arguments.log, "m,n,k,config,estimated_us,us\n", arguments.table);
  const Context context(where);
  const std::vector<tools::Size> sizes = sizes_of(sweep, form.tuning_ms(context.device()), form);
  const std::size_t results_per_size = form.is_layer() ? 2 : 1;
  int status = 0;
  std::map<std::string_view, std::vector<double>> regrets;
  const auto report = [&](std::size_t index, const TuningResult& found) {
    const Problem& p = found.problem;
    regrets[timing::range_of(sizes[index / results_per_size].m)].push_back(found.regret);
    for (const std::string& fault : found.faults) {
      fmt::print(stderr, "wrong result, so not timed: {}\n", fault);
      status = 1;
    }
    fmt::print("[{}/{}] {}: {}, {:.2f} us, the best of {}\n", index + 1, results_per_size * sizes.size(),
               describe(p), found.row.config, found.row.microseconds, found.timings.size());
    std::fflush(stdout);
    for (const TimedCandidate& timed : found.timings) {
      log.add(fmt::format("{},{},{},{},{:.3f},{:.3f}\n", tuned_m(p), p.n, p.k,
                          name_of(timed.candidate.config), timed.candidate.estimated_us, timed.microseconds));
    }
    log.save();
  };
  const TuneOptions options{.table = arguments.table, .shortlist = arguments.shortlist, .progress = report};
  if (form.is_layer()) {
    matmux::tune(context, form.layers(sizes), options);
  } else {
    matmux::tune(context, form.problems(sizes), options);
  }
  for (const auto& [range, ratios] : regrets) {
    fmt::print(
        "{:<8} {:>3} points: the cost model alone takes {:.3f}x the time of the fastest (worst {:.2f}x)\n",
        range, ratios.size(), timing::geometric_mean(ratios), std::ranges::max(ratios));
  }
  fmt::print("wrote {0}; use it with MATMUX_TUNING={0}\n", arguments.table.string());
  return status;
}

}  // namespace matmux::cli
