#include <algorithm>
#include <cstdio>
#include <map>

#include "cli/report_file.hpp"
#include "cli/sweep.hpp"

namespace matmux::cli {

int tune(const Sweep& sweep, const TuneArguments& arguments, const ProblemForm& form,
         const ContextOptions& where) {
  if (arguments.table.empty()) fail(ErrorKind::argument, "the table's path is empty");
  ReportFile log(arguments.log, "m,n,k,config,estimated_us,us\n", arguments.table);
  const Context context(where);
  const std::vector<Problem> problems = problems_of(sweep, timing::kTuningM, form, context.device());
  int status = 0;
  std::map<std::string_view, std::vector<double>> regrets;
  const auto report = [&](std::size_t index, const TuningResult& found) {
    const Problem& p = problems[index];
    regrets[timing::range_of(p.m)].push_back(found.regret);
    for (const std::string& fault : found.faults) {
      fmt::print(stderr, "wrong result, so not timed: {}\n", fault);
      status = 1;
    }
    fmt::print("[{}/{}] {}: {}, {:.2f} us, the best of {}\n", index + 1, problems.size(), describe(p),
               found.row.config, found.row.microseconds, found.timings.size());
    std::fflush(stdout);
    for (const TimedCandidate& timed : found.timings) {
      log.add(fmt::format("{},{},{},{},{:.3f},{:.3f}\n", p.m, p.n, p.k, name_of(timed.candidate.config),
                          timed.candidate.estimated_us, timed.microseconds));
    }
    log.save();
  };
  matmux::tune(context, problems,
               {.table = arguments.table, .shortlist = arguments.shortlist, .progress = report});
  for (const auto& [range, ratios] : regrets) {
    fmt::print(
        "{:<8} {:>3} points: the cost model alone takes {:.3f}x the time of the fastest (worst {:.2f}x)\n",
        range, ratios.size(), timing::geometric_mean(ratios), std::ranges::max(ratios));
  }
  fmt::print("wrote {0}; use it with MATMUX_TUNING={0}\n", arguments.table.string());
  return status;
}

}  // namespace matmux::cli
