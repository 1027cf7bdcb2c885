#include "bench/tune.hpp"

#include <cstdio>

#include "cli/sweep.hpp"
#include "support/file.hpp"

namespace matmux::cli {
namespace {

/// A time at one M speaks for smaller ones, but not for those below half of it or another measured one. The
/// smallest tile holds 8 rows, and from 8192 on the best config no longer changes.
TuningRow row_for(const Problem& p, std::int64_t previous_m, const bench::Measurement& winner,
                  const Context& context) {
  return {.device = context.device().name,
          .compiler = context.compiler(),
          .dtype = std::string(name_of(p.a.type)),
          .n = p.n,
          .k = p.k,
          .m_min = std::max(previous_m, p.m <= 8 ? 0 : p.m / 2) + 1,
          .m_max = p.m >= 8192 ? kMaxExtent : p.m,
          .config = name_of(winner.candidate.config),
          .microseconds = winner.score_us()};
}

}  // namespace

int tune(const Sweep& sweep, const TuneArguments& arguments, const Choice& choice,
         const ContextOptions& where) {
  // A file that is not a table is refused now, and not after the first search.
  if (std::error_code error; std::filesystem::exists(arguments.table, error))
    TuningTable::load(arguments.table);
  if (choice.scales == "block") fail(ErrorKind::argument, "tuning rows do not cover block scales");
  const Context context(where);
  const std::vector<Problem> problems = problems_of(sweep, bench::kTuningM, choice, context.device());
  bench::Pool pool(context, problems.front().a.type);

  std::string log = "m,n,k,config,estimated_us,plain_us,overlapped_us\n";
  int status = 0;
  for (std::size_t i = 0; i < problems.size(); ++i) {
    const Problem& p = problems[i];
    fmt::print("[{}/{}] {}: ", i + 1, problems.size(), describe(p));
    std::fflush(stdout);
    const bench::Search found = bench::search(bench::Workload(pool, p), arguments.shortlist);
    for (const std::string& fault : found.faults) {
      fmt::print(stderr, "wrong result, so not timed: {}\n", fault);
      status = 1;
    }
    if (found.measurements.empty())
      fail(ErrorKind::device, "no config gave the right result at {}", describe(p));

    const bool same_shape =
        i > 0 && problems[i - 1].n == p.n && problems[i - 1].k == p.k && problems[i - 1].m < p.m;
    const TuningRow row = row_for(p, same_shape ? problems[i - 1].m : 0, found.measurements.front(), context);
    TuningTable::record(arguments.table, row);
    fmt::print("{}, {:.2f} us, the best of {}\n", row.config, row.microseconds, found.measurements.size());

    if (arguments.log.empty()) continue;
    for (const bench::Measurement& m : found.measurements) {
      log += fmt::format("{},{},{},{},{:.3f},{:.3f},{:.3f}\n", p.m, p.n, p.k, name_of(m.candidate.config),
                         m.candidate.estimated_us, m.plain_us, m.overlapped_us);
    }
    write_atomically(arguments.log, {log}, Keep::as_document);
  }
  fmt::print("wrote {0}; use it with MATMUX_TUNING={0}\n", arguments.table.string());
  return status;
}

}  // namespace matmux::cli
