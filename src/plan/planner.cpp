#include <algorithm>
#include <optional>

#include "plan/family.hpp"
#include "plan/validate.hpp"
#include "support/fail.hpp"

namespace matmux {
namespace {

Candidate assess(const Config& config, const Problem& problem, const Device& device) {
  const FamilyRules& rules = rules_of(config.family);
  if (!rules.runs_on(device)) return {config, 0, "its family is for other devices"};
  if (problem.split_k && config.tiling.split_k > *problem.split_k) {
    return {config, 0, "it splits K more often than split_k allows"};
  }
  if (const std::string_view refusal = rules.refusal(config.tiling, problem); !refusal.empty()) {
    return {config, 0, refusal};
  }
  const Schedule schedule = rules.schedule(config.tiling, problem, device);
  return {config, rules.estimate_us(config.tiling, schedule, problem, device), {}};
}

std::optional<Candidate> from_table(const TuningTable& table, const Problem& problem, const Device& device) {
  for (auto row = table.rows.rbegin(); row != table.rows.rend(); ++row) {
    if (!row->covers(problem, device)) continue;
    try {
      const Candidate candidate = assess(parse_config(row->config), problem, device);
      if (candidate.refusal.empty()) return candidate;
    } catch (const Error&) {
      continue;  // another release's kernel
    }
  }
  return std::nullopt;
}

bool is_better(const Candidate& x, const Candidate& y) {
  return x.refusal.empty() != y.refusal.empty() ? x.refusal.empty() : x.estimated_us < y.estimated_us;
}

Plan settle(const Candidate& choice, PlanSource source, std::vector<Candidate> candidates,
            const Problem& problem, const Device& device) {
  const auto is_choice = [&](const Candidate& other) { return other.config == choice.config; };
  if (std::none_of(candidates.begin(), candidates.end(), is_choice)) {
    candidates.insert(std::upper_bound(candidates.begin(), candidates.end(), choice, is_better), choice);
  }
  return {.config = choice.config,
          .schedule = rules_of(choice.config.family).schedule(choice.config.tiling, problem, device),
          .source = source,
          .estimated_us = choice.estimated_us,
          .candidates = std::move(candidates)};
}

}  // namespace

std::span<const FamilyRules> families() {
  static const FamilyRules all[] = {sm90_skinny_rules(), sm90_persistent_rules(), sm80_general_rules(),
                                    cpu_blocked_rules()};
  return all;
}

const FamilyRules& rules_of(Family family) {
  for (const FamilyRules& rules : families()) {
    if (rules.family == family) return rules;
  }
  fail(ErrorKind::argument, "{} is not a Family", static_cast<int>(family));
}

std::string_view backend_of(Family family) { return rules_of(family).backend; }

std::string_view name_of(PlanSource source) {
  switch (source) {
    case PlanSource::table: return "table";
    case PlanSource::heuristic: return "heuristic";
    case PlanSource::forced: break;
  }
  return "forced";
}

std::vector<Config> catalogue(const Device& device) {
  std::vector<Config> configs;
  for (const FamilyRules& rules : families()) {
    if (!rules.runs_on(device)) continue;
    for (const Tiling& tiling : rules.catalogue) configs.push_back({rules.family, tiling});
  }
  return configs;
}

Plan plan(const Problem& problem, const Device& device, const TuningTable& table) {
  validate(problem, "plan");
  if (device.units < 1)
    fail(ErrorKind::argument, "plan: a device needs units, but '{}' has {}", device.name, device.units);

  if (problem.config) {
    const Candidate forced = assess(*problem.config, problem, device);
    if (!forced.refusal.empty()) {
      fail(ErrorKind::argument, "plan: config {} cannot serve {} on {}: {}", name_of(forced.config),
           describe(problem), device.name, forced.refusal);
    }
    return settle(forced, PlanSource::forced, {}, problem, device);
  }

  std::vector<Candidate> candidates;
  for (const Config& config : catalogue(device)) candidates.push_back(assess(config, problem, device));
  std::stable_sort(candidates.begin(), candidates.end(), is_better);
  if (candidates.empty() || !candidates.front().refusal.empty()) {
    fail(ErrorKind::device,
         "plan: this release has no kernel for {}; a Context on such a machine uses the CPU", device.name);
  }

  const std::optional<Candidate> tuned = from_table(table, problem, device);
  const Candidate choice = tuned.value_or(candidates.front());
  return settle(choice, tuned ? PlanSource::table : PlanSource::heuristic, std::move(candidates), problem,
                device);
}

}  // namespace matmux
