#include "bench/tune.hpp"

#include <algorithm>
#include <cstdio>
#include <map>

#include "cli/sweep.hpp"
#include "support/file.hpp"

namespace matmux::cli {

int tune(const Sweep& sweep, const TuneArguments& arguments, const Choice& choice,
         const ContextOptions& where) {
  if (arguments.table.empty()) fail(ErrorKind::argument, "the table's path is empty");
  const Context context(where);
  const std::vector<Problem> problems = problems_of(sweep, bench::kTuningM, choice, context.device());
  std::string log = "m,n,k,config,estimated_us,us\n";
  int status = 0;
  std::map<std::string_view, std::vector<double>> regrets;
  const auto report = [&](std::size_t index, const bench::Search& found, const TuningRow& row) {
    const Problem& p = problems[index];
    regrets[bench::range_of(p.m)].push_back(found.regret);
    for (const std::string& fault : found.faults) {
      fmt::print(stderr, "wrong result, so not timed: {}\n", fault);
      status = 1;
    }
    fmt::print("[{}/{}] {}: {}, {:.2f} us, the best of {}\n", index + 1, problems.size(), describe(p),
               row.config, row.microseconds, found.measurements.size());
    std::fflush(stdout);
    if (arguments.log.empty()) return;
    for (const bench::Measurement& m : found.measurements) {
      log += fmt::format("{},{},{},{},{:.3f},{:.3f}\n", p.m, p.n, p.k, name_of(m.candidate.config),
                         m.candidate.estimated_us, m.us);
    }
    write_atomically(arguments.log, {log}, Keep::as_document);
  };
  bench::tune(context, problems, arguments.shortlist, arguments.table, report);
  for (const auto& [range, ratios] : regrets) {
    fmt::print(
        "{:<8} {:>3} points: the cost model alone takes {:.3f}x the time of the fastest (worst {:.2f}x)\n",
        range, ratios.size(), bench::geometric_mean(ratios), std::ranges::max(ratios));
  }
  fmt::print("wrote {0}; use it with MATMUX_TUNING={0}\n", arguments.table.string());
  return status;
}

}  // namespace matmux::cli
