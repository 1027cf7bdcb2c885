#include <fmt/format.h>

#include <map>

#include "cli/commands.hpp"
#include "tools/plan_json.hpp"

namespace matmux::cli {
namespace {

constexpr int kRunnersUp = 6;

void print_text(const Problem& problem, const Device& device, const Plan& chosen, bool all) {
  const Tiling& tiling = chosen.config.tiling;
  const Schedule& schedule = chosen.schedule;
  const char* why = chosen.source == PlanSource::table ? "a tuning row measured it fastest"
                    : chosen.source == PlanSource::heuristic
                        ? "no tuning row covers the problem, and the cost model ranks it first"
                        : "--config";
  fmt::print("problem   {}\ndevice    {}\nbackend   {}\nkernel    {}\nsource    {}: {}\n", describe(problem),
             device.name, backend_of(chosen.config.family), name_of(chosen.config), name_of(chosen.source),
             why);
  fmt::print("schedule  {} blocks, tiles of {}x{}, split_k {}", schedule.blocks, tiling.m, schedule.box_n,
             chosen.config.splits());
  if (schedule.stages > 0) fmt::print(", {} stages in {} KiB", schedule.stages, schedule.shared_bytes / 1024);
  if (chosen.scratch.bytes() > 0)
    fmt::print(", {} KiB of scratch memory", ceil_div(chosen.scratch.bytes(), 1024));
  fmt::print("\nestimate  {:.1f} us\n", chosen.estimated_us);

  int losers = 0;
  std::map<std::pair<std::string_view, std::string_view>, int> refusals;
  for (const Candidate& candidate : chosen.candidates) {
    if (!candidate.refusal.empty()) {
      ++refusals[{name_of(candidate.config.family), candidate.refusal}];
    } else if (candidate.config != chosen.config && (++losers <= kRunnersUp || all)) {
      fmt::print("{:<10}{:<56}{:>10.1f} us\n", losers == 1 ? "lost" : "", name_of(candidate.config),
                 candidate.estimated_us);
    }
  }
  if (losers > kRunnersUp && !all) fmt::print("          and {} more (--all)\n", losers - kRunnersUp);
  for (const auto& [cause, count] : refusals)
    fmt::print("declined  {} of {}: {}\n", count, cause.first, cause.second);
}

}  // namespace

int explain(const ExplainArguments& arguments, const ProblemForm& form, const ContextOptions& where) {
  const Problem problem = form.problem(arguments.m, arguments.n, arguments.k);
  // With a target, the context only gathers the tuning rows, and need not wake a GPU.
  ContextOptions options = where;
  if (!arguments.target.empty()) options.device = "cpu";
  const Context context(options);
  const Device& device = arguments.target.empty() ? context.device() : target(arguments.target);
  const Plan chosen = plan(problem, device, context.tuning());
  if (arguments.json) {
    fmt::print("{}\n", tools::plan_json(problem, device, chosen));
  } else {
    print_text(problem, device, chosen, arguments.all);
  }
  return 0;
}

}  // namespace matmux::cli
