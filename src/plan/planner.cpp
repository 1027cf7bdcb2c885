#include <algorithm>
#include <optional>

#include "plan/groups.hpp"
#include "plan/passes.hpp"
#include "plan/ranked_rows.hpp"
#include "plan/validate.hpp"
#include "support/fail.hpp"
#include "support/fork.hpp"

namespace matmux {
namespace {

constexpr std::int64_t kMostRepackedBytes = std::int64_t{2} << 30;
constexpr int kMostPlanes = 4096;

/// One call of plan().
class Planner {
 public:
  Planner(const Problem& problem, const Device& device, std::span<const Config> fused)
      : exact_(problem), problem_(problem), device_(device), fused_(fused) {
    problem_.m = ranked_rows(problem);
    if (problem.batch_invariant) invariant_backend_ = find_invariant_backend();
  }

  /// Lambdas reach a kernel that was not compiled with them only through the reducer.
  [[nodiscard]] Config reaching_hooks(Config config) const {
    if (!problem_.hooks.are_compiled || device_.platform == Platform::cpu) return config;
    const bool is_listed = std::ranges::contains(fused_, Config{config.family, config.tiling});
    if (!is_listed || (has_unaligned_operand() && !config.repack)) config.planes = std::max(config.planes, 1);
    return config;
  }

  [[nodiscard]] Candidate assess(const Config& config) const {
    const Problem seen = kernel_problem(config, problem_);
    if (const std::string_view why = refusal(config, seen); !why.empty()) return {config, 0, why};
    const FamilyRules& rules = rules_of(config.family);
    const double kernel_us = rules.estimate_us(config, rules.schedule(config, seen, device_), seen, device_);
    return {config, kernel_us + passes_us(config, problem_, device_), {}};
  }

  /// Each config of the catalogue: as it is, on repacked operands, and with K cut into planes. The best
  /// first.
  [[nodiscard]] std::vector<Candidate> rank() const {
    const bool may_repack = !reads_any_layout(device_) && has_unaligned_operand();
    std::vector<Candidate> candidates;
    for (Config config : catalogue(device_, problem_.mainloop())) {
      for (int repack = 0; repack <= (may_repack ? 1 : 0); ++repack) {
        config.repack = repack != 0;
        if (!candidates.emplace_back(assess(reaching_hooks(config))).refusal.empty()) continue;
        if (const std::optional<Config> deeper = with_planes(config, problem_, device_))
          candidates.push_back(assess(*deeper));
      }
    }
    std::stable_sort(candidates.begin(), candidates.end(), is_better);
    return candidates;
  }

  /// Rows are measured on kernels that lambdas may lack.
  [[nodiscard]] std::optional<Candidate> from_table(const TuningTable& table) const {
    for (auto row = table.rows.rbegin(); row != table.rows.rend(); ++row) {
      if (!row->covers(exact_, device_)) continue;
      try {
        const Candidate candidate = assess(parse_config(row->config));
        if (candidate.refusal.empty() && reaching_hooks(candidate.config) == candidate.config)
          return candidate;
      } catch (const Error&) {
        continue;  // another release's kernel
      }
    }
    return std::nullopt;
  }

  [[nodiscard]] Plan settle(const Candidate& choice, PlanSource source,
                            std::vector<Candidate> candidates) const {
    if (!std::ranges::contains(candidates, choice.config, &Candidate::config))
      candidates.insert(std::ranges::upper_bound(candidates, choice, is_better), choice);
    const Problem seen = kernel_problem(choice.config, exact_);
    return {.config = choice.config,
            .kernel_problem = seen,
            .spec = {choice.config.tiling, seen.mainloop(), store_of(choice.config, seen), seen.ops},
            .schedule = rules_of(choice.config.family).schedule(choice.config, seen, device_),
            .scratch = scratch_for(choice.config, exact_),
            .source = source,
            .estimated_us = choice.estimated_us,
            .candidates = std::move(candidates)};
  }

 private:
  [[nodiscard]] bool has_unaligned_operand() const {
    return problem_.a.layout != Layout::k_major || problem_.b.layout != Layout::k_major;
  }

  [[nodiscard]] std::string_view grouping_refusal(const Config& config) const {
    if (problem_.grouping == Grouping::none) return {};
    if (config.planes > 0) return "groups take no planes";
    if (config.repack && (batches_rows(problem_.grouping) || problem_.b.layout != Layout::k_major))
      return "a batch is not repacked";
    return {};
  }

  /// Back ends sum in different orders, so batch invariance keeps to the first that takes these weights,
  /// whatever a is.
  [[nodiscard]] std::string_view find_invariant_backend() const {
    Problem typical = problem_;
    typical.m = 64;
    Config repacking;
    repacking.repack = true;
    const bool can_repack_a = grouping_refusal(repacking).empty();
    if (can_repack_a) typical.a.layout = Layout::k_major;
    // One row counts as aligned whatever its length, but several rows of that length would not.
    if (!can_repack_a && typical.k * size_of(typical.a.type) % 16 != 0)
      typical.a.layout = Layout::k_major_unaligned;
    for (Config config : catalogue(device_, typical.mainloop())) {
      config.repack = typical.b.layout != Layout::k_major && typical.grouping == Grouping::none &&
                      !reads_any_layout(device_);
      const FamilyRules& rules = rules_of(config.family);
      const Problem seen = kernel_problem(config, typical);
      if (rules.invariance_refusal != nullptr && feature_refusal(rules, seen).empty() &&
          rules.refusal(config.tiling, seen).empty())
        return rules.backend;
    }
    return {};
  }

  [[nodiscard]] std::string_view invariance_refusal(const Config& config, const Problem& seen) const {
    if (!problem_.batch_invariant) return {};
    const FamilyRules& rules = rules_of(config.family);
    if (rules.invariance_refusal == nullptr) return "the family is not batch-invariant";
    if (rules.backend != invariant_backend_)
      return "another family sums these weights under batch invariance";
    return rules.invariance_refusal(config, seen);
  }

  static bool is_better(const Candidate& x, const Candidate& y) {
    return x.refusal.empty() != y.refusal.empty() ? x.refusal.empty() : x.estimated_us < y.estimated_us;
  }

  [[nodiscard]] std::string_view refusal(const Config& config, const Problem& seen) const {
    const FamilyRules& rules = rules_of(config.family);
    if (!rules.runs_on(device_)) return "its family is for other devices";
    if (const std::string_view why = feature_refusal(rules, seen); !why.empty()) return why;
    if (const std::string_view why = rules.refusal(config.tiling, seen); !why.empty()) return why;
    if (config.planes < 0 || config.planes > (rules.k_tile != nullptr ? kMostPlanes : 1))
      return "the family cannot fill so many planes";
    if (const std::string_view why = grouping_refusal(config); !why.empty()) return why;
    if (const std::string_view why = invariance_refusal(config, seen); !why.empty()) return why;
    if (problem_.split_k && config.splits() > *problem_.split_k)
      return "it splits K more often than split_k allows";
    if (config.splits() > 1 && seen.grouping != Grouping::summed_pairs &&
        split_count(ceil_div(seen.k, rules.k_tile(config.tiling, seen)), config.splits()) !=
            config.splits()) {
      return "a split of K would be empty";
    }
    if (config.repack && reads_any_layout(device_)) return "the device reads any layout as it is";
    const Scratch scratch = scratch_for(config, problem_);
    return scratch.a_bytes + scratch.b_bytes > kMostRepackedBytes ? "repacking would take over 2 GiB" : "";
  }

  const Problem& exact_;
  Problem problem_;  ///< with the M that configs are assessed on
  const Device& device_;
  std::span<const Config> fused_;
  std::string_view invariant_backend_;
};

}  // namespace

std::string_view name_of(PlanSource source) {
  switch (source) {
    case PlanSource::table: return "table";
    case PlanSource::heuristic: return "heuristic";
    case PlanSource::forced: break;
  }
  return "forced";
}

bool can_serve(const Problem& problem, const Device& device) {
  const DelayForks delay;
  const std::vector<Candidate> candidates = Planner(problem, device, {}).rank();
  return !candidates.empty() && candidates.front().refusal.empty();
}

Plan plan(const Problem& problem, const Device& device, const TuningTable& table,
          std::span<const Config> fused) {
  const DelayForks delay;  // the catalogues are statics, which the first plan initialises
  validate(problem, "plan");
  if (device.units < 1)
    fail(ErrorKind::argument, "plan: a device needs units, but '{}' has {}", device.name, device.units);
  if (device.platform == Platform::cpu && !(problem.hooks.map.empty() && problem.hooks.sink.empty())) {
    fail(ErrorKind::argument,
         "plan: hooks in source text need a GPU, but the device is the CPU; there, pass lambdas");
  }
  if (device.platform != Platform::cpu && problem.hooks.are_compiled && !problem.hooks.has_sink &&
      is_fnuz(problem.ops.out)) {
    fail(ErrorKind::type, "plan: a __device__ map cannot write {}; give it as source text",
         name_of(problem.ops.out));
  }
  const Planner planner(problem, device, fused);

  if (problem.config) {
    const Candidate forced = planner.assess(planner.reaching_hooks(*problem.config));
    if (!forced.refusal.empty()) {
      fail(ErrorKind::argument, "plan: config {} cannot serve {} on {}: {}", name_of(forced.config),
           describe(problem), device.name, forced.refusal);
    }
    return planner.settle(forced, PlanSource::forced, {});
  }

  std::vector<Candidate> candidates = planner.rank();
  if (candidates.empty()) {
    fail(ErrorKind::device,
         "plan: this release has no kernel for {}; a Context on such a machine uses the CPU", device.name);
  }
  if (const std::string_view why = candidates.front().refusal; !why.empty())
    fail(ErrorKind::type, "plan: no kernel for {} serves {}: {}; the CPU takes every type", device.name,
         describe(problem), why);
  const std::optional<Candidate> tuned = planner.from_table(table);
  const Candidate choice = tuned.value_or(candidates.front());
  return planner.settle(choice, tuned ? PlanSource::table : PlanSource::heuristic, std::move(candidates));
}

}  // namespace matmux
