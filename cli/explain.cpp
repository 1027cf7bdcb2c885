#include <fmt/format.h>

#include <map>

#include "cli/commands.hpp"
#include "tools/plan_json.hpp"

namespace matmux::cli {
namespace {

constexpr int kRunnersUp = 6;

void print_plan(const Plan& chosen, bool all) {
  const Tiling& tiling = chosen.config.tiling;
  const Schedule& schedule = chosen.schedule;
  const char* why = chosen.source == PlanSource::table ? "a tuning row measured it fastest"
                    : chosen.source == PlanSource::heuristic
                        ? "no tuning row covers the problem, and the cost model ranks it first"
                        : "--config";
  fmt::print("backend   {}\nkernel    {}\nsource    {}: {}\n", backend_of(chosen.config.family),
             name_of(chosen.config), name_of(chosen.source), why);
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

void print_text(const Problem& problem, const Device& device, const Plan& chosen, bool all) {
  fmt::print("problem   {}\ndevice    {}\n", describe(problem), device.name);
  print_plan(chosen, all);
}

void print_text(const MoeProblem& layer, const Device& device, const MoePlan& chosen, bool all) {
  fmt::print("layer     {}\ndevice    {}\npath      {}\n", describe(layer), device.name,
             chosen.sorts ? "sort the tokens by expert, two grouped products, and add each token's terms"
                          : "two products, pair by pair, with no sort");
  if (layer.gate_up.m > layer.most_tokens())
    fmt::print("pieces    of at most {} tokens, of which this is the first\n", layer.most_tokens());
  fmt::print("scratch   {} KiB\nestimate  {:.1f} us\n", ceil_div(chosen.scratch.bytes, 1024),
             chosen.estimated_us());
  for (const auto& [name, product] : {std::pair{"gate_up", &chosen.gate_up}, {"down", &chosen.down}}) {
    fmt::print("\n{:<10}{}\n", name, describe(product->problem));
    print_plan(product->plan, all);
  }
}

template <class AnyProblem>
void explain_problem(const AnyProblem& problem, const ExplainArguments& arguments,
                     const ContextOptions& where) {
  // With a target, the context only gathers the tuning rows, and need not wake a GPU.
  ContextOptions options = where;
  if (!arguments.target.empty()) options.device = "cpu";
  const Context context(options);
  const Device& device = arguments.target.empty() ? context.device() : target(arguments.target);
  const auto chosen = plan(problem, device, context.tuning());
  if (arguments.json) {
    fmt::print("{}\n", tools::plan_json(problem, device, chosen));
  } else {
    print_text(problem, device, chosen, arguments.all);
  }
}

}  // namespace

int explain(const ExplainArguments& arguments, const ProblemForm& form, const ContextOptions& where) {
  if (form.is_layer()) {
    explain_problem(form.layer(arguments.m, arguments.n, arguments.k), arguments, where);
  } else {
    explain_problem(form.problem(arguments.m, arguments.n, arguments.k), arguments, where);
  }
  return 0;
}

}  // namespace matmux::cli
