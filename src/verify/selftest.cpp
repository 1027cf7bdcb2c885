#include "verify/selftest.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <memory>
#include <ranges>

#include "plan/passes.hpp"
#include "verify/exercises.hpp"
#include "verify/group_trial.hpp"
#include "verify/moe_trial.hpp"
#include "verify/supported_types.hpp"

namespace matmux::verify {
namespace {

constexpr std::size_t kConfigsAFeature = 12;

/// An exercise with its operands drawn.
struct Drill {
  Problem product;  ///< that the config is forced on
  std::function<std::optional<std::string>(const Options&)> run;
};

/// Empty if the device has no kernels for that path.
std::optional<Drill> layer_drill(const Context& context, const Case& spec, Grouping grouping) {
  const auto trial = std::make_shared<MoeTrial>(context, MoeCase{spec, 9, 8, 0.1, 0.3});
  const bool sorts = !goes_by_pairs(grouping),
             is_first = grouping == Grouping::gathered || grouping == Grouping::pairs;
  const MoePlan planned =
      plan(trial->problem({.sorts = sorts ? std::optional(true) : std::nullopt}), context.device());
  if (planned.sorts != sorts) return std::nullopt;
  return Drill{(is_first ? planned.gate_up : planned.down).problem, [=](const Options& options) {
                 MoeOptions own{.pdl = options.pdl, .constant_b = options.constant_b, .sorts = sorts};
                 (is_first ? own.gate_up_config : own.down_config) = options.config;
                 return trial->run(own);
               }};
}

std::optional<Drill> drill_for(const Context& context, const Exercise& exercise) {
  const Case spec = with_supported_types(exercise.spec, context.device());
  const auto of = [](const auto& trial) {
    return Drill{trial->problem(), [trial](const Options& options) { return trial->run(options); }};
  };
  if (exercise.grouping == Grouping::none) return of(std::make_shared<Trial>(context, spec));
  if (exercise.grouping > Grouping::offsets) return layer_drill(context, spec, exercise.grouping);
  // Either as offsets or as counts, these give an empty group and ragged ones.
  return of(
      std::make_shared<GroupTrial>(context, GroupCase{spec, exercise.grouping, 4, {0, 3, 3, spec.m - 9}}));
}

bool is_in_scope(const Exercise& exercise, const Scope& scope, const Device& device) {
  const Case& spec = exercise.spec;
  if (const std::optional<Operand>& b = scope.weights) {
    const bool is_that_type = spec.b_type == b->type && size_of(spec.a_type) == 2;
    if (spec.packing.format != b->packing.format || (!spec.packing.is_packed() && !is_that_type))
      return false;
  }
  const Problem like = Problem::packed(1, 256, 256, DType::bf16, DType::bf16).grouped(exercise.grouping, 1);
  return supports_weight(device, spec) && can_serve(like, device);
}

struct Entry {
  Verdict* verdict;
  Problem problem;
};

std::vector<Entry> entries_for(const Exercise& exercise, std::size_t number, const Problem& product,
                               std::vector<Verdict>& verdicts, const Device& device) {
  const std::vector<Config> every = catalogue(device), meant = catalogue(device, product.mainloop());
  const auto is_among = [](const std::vector<Config>& configs, const Config& config) {
    return std::ranges::contains(configs, config);
  };
  std::vector<Entry> entries;
  for (Verdict& verdict : verdicts) {
    // A config that is meant for other main loops would be one more kernel to compile, which no plan uses.
    const bool is_meant_for_others = !is_among(meant, verdict.config) && is_among(every, verdict.config);
    if (is_meant_for_others) continue;
    const Config config{verdict.config.family, verdict.config.tiling, exercise.planes,
                        exercise.repack && !reads_any_layout(device)};
    Entry entry{&verdict, product};
    entry.problem.config = exercise.is_for_every_config ? verdict.config : config;
    if (has_kernel(entry.problem, device)) entries.push_back(std::move(entry));
  }
  const std::size_t apart = exercise.is_for_every_config ? 1 : ceil_div(entries.size(), kConfigsAFeature);
  std::size_t position = number;
  std::erase_if(entries, [&](const Entry& entry) {
    // Some configs are only for groups, and none may go untried.
    const bool is_untried = entry.verdict->calls == 0;
    return position++ % apart != 0 && !is_untried && backend_of(entry.verdict->config.family) == "sm90";
  });
  return entries;
}

}  // namespace

std::vector<Verdict> selftest(const Context& context, const std::vector<Config>& configs, const Scope& scope,
                              const std::function<void(std::size_t, std::size_t)>& progress) {
  constexpr std::array levels{Pdl::off, Pdl::on, Pdl::at_beginning, Pdl::no_wait};
  std::vector<Verdict> verdicts(configs.size());
  for (auto [verdict, config] : std::views::zip(verdicts, configs)) verdict.config = config;

  const std::vector<Exercise> all = exercises(scope.small);
  for (std::size_t number = 0; number < all.size(); ++number) {
    if (!is_in_scope(all[number], scope, context.device())) continue;
    const std::optional<Drill> drill = drill_for(context, all[number]);
    if (!drill) continue;
    const std::vector<Entry> entries =
        entries_for(all[number], number, drill->product, verdicts, context.device());
    std::vector<Problem> problems(entries.size());
    for (std::size_t i = 0; i < entries.size(); ++i) problems[i] = entries[i].problem;
    context.prepare(problems);

    for (const auto& [verdict, problem] : entries) {
      const Options options{.pdl = levels[verdict->calls % levels.size()],
                            .constant_b = verdict->calls % 3 != 0,
                            .config = problem.config};
      if (const auto fault = drill->run(options))
        verdict->faults.push_back(fmt::format("{}: {}", describe(problem), *fault));
      ++verdict->calls;
    }
    if (progress) progress(number + 1, all.size());
  }
  if (scope.weights) std::erase_if(verdicts, [](const Verdict& verdict) { return verdict.calls == 0; });
  for (Verdict& verdict : verdicts) {
    if (verdict.calls == 0) verdict.faults.emplace_back("it serves none of the test's shapes on this device");
  }
  return verdicts;
}

}  // namespace matmux::verify
