#include <fmt/format.h>

#include <map>
#include <nlohmann/json.hpp>

#include "cli/commands.hpp"

namespace matmux::cli {
namespace {

constexpr int kRunnersUp = 6;

void print_json(const Problem& problem, const Device& device, const Plan& chosen) {
  nlohmann::ordered_json candidates = nlohmann::ordered_json::array();
  for (const Candidate& candidate : chosen.candidates) {
    if (candidate.config == chosen.config) continue;
    nlohmann::ordered_json& entry = candidates.emplace_back();
    entry["kernel"] = name_of(candidate.config);
    if (candidate.refusal.empty()) {
      entry["estimated_us"] = candidate.estimated_us;
    } else {
      entry["refusal"] = candidate.refusal;
    }
  }
  const Tiling& tiling = chosen.config.tiling;
  const nlohmann::ordered_json all = {
      {"m", problem.m},
      {"n", problem.n},
      {"k", problem.k},
      {"dtype", name_of(problem.a.type)},
      {"out_dtype", name_of(problem.steps.out)},
      {"device", device.name},
      {"backend", backend_of(chosen.config.family)},
      {"source", name_of(chosen.source)},
      {"kernel", name_of(chosen.config)},
      {"family", name_of(chosen.config.family)},
      {"tile", {tiling.m, chosen.schedule.box_n, tiling.k}},
      {"split_k", chosen.config.splits()},
      {"scratch_bytes", chosen.scratch.bytes()},
      {"blocks", chosen.schedule.blocks},
      {"threads", chosen.schedule.threads},
      {"stages", chosen.schedule.stages},
      {"shared_bytes", chosen.schedule.shared_bytes},
      {"estimated_us", chosen.estimated_us},
      {"candidates", candidates},
  };
  fmt::print("{}\n", all.dump(2));
}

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

int explain(const ExplainArguments& arguments, const Choice& choice, const ContextOptions& where) {
  const Problem problem = choice.problem(arguments.m, arguments.n, arguments.k);
  // With a target, the context only gathers the tuning rows, and need not wake a GPU.
  ContextOptions options = where;
  if (!arguments.target.empty()) options.device = "cpu";
  const Context context(options);
  const Device& device = arguments.target.empty() ? context.device() : target(arguments.target);
  const Plan chosen = plan(problem, device, context.tuning());
  if (arguments.json) {
    print_json(problem, device, chosen);
  } else {
    print_text(problem, device, chosen, arguments.all);
  }
  return 0;
}

}  // namespace matmux::cli
