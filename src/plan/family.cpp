#include "plan/family.hpp"

#include <algorithm>

#include "support/fail.hpp"

namespace matmux {

std::span<const FamilyRules> families() {
  static const FamilyRules all[] = {sm100_persistent_rules(), sm90_skinny_rules(), sm90_persistent_rules(),
                                    sm80_general_rules(),     cpu_blocked_rules(), cdna_tiled_rules(),
                                    metal_matmul2d_rules()};
  return all;
}

const FamilyRules& rules_of(Family family) {
  for (const FamilyRules& rules : families()) {
    if (rules.family == family) return rules;
  }
  fail(ErrorKind::argument, "{} is not a Family", static_cast<int>(family));
}

std::string_view feature_refusal(const FamilyRules& rules, const Problem& problem) {
  const Mainloop loop = problem.mainloop();
  struct Need {
    bool is_present;
    Feature feature;
    std::string_view refusal;
  };
  // A new field of the main loop stops this from compiling, until it is either a feature or, like fast_accum
  // and tf32, a permission that a family may ignore.
  [[maybe_unused]] const auto& [a, b, gated, fast_accum, tf32, grouping, wide_a] = loop;
  const Need needs[] = {
      {loop.block_scaled(), Feature::block_scales, "the family takes no block scales"},
      {gated, Feature::gated, "the family takes no gated activation"},
      {b.packing.is_packed(), Feature::packed_weights, "the family takes no packed weights"},
      {loop.decodes_b() && !b.packing.is_packed(), Feature::mixed_types,
       "the family takes no 8-bit weights under 16-bit activations"},
      {problem.ops.has_limit, Feature::limit, "the family takes no limit"},
      {problem.ops.interleaved, Feature::interleaved, "the family takes no interleaved gates"},
      {grouping != Grouping::none, Feature::groups, "the family takes no batches or groups"},
      {goes_by_pairs(grouping), Feature::pairs, "the family takes no unsorted pairs"}};
  for (const Need& need : needs) {
    if (need.is_present && !std::ranges::contains(rules.features, need.feature)) return need.refusal;
  }
  return {};
}

Store store_of(const Config& config, const Problem& problem) {
  const FamilyRules& rules = rules_of(config.family);
  return rules.store != nullptr ? rules.store(config, problem) : Store::rows;
}

std::string_view backend_of(Family family) { return rules_of(family).backend; }

std::vector<Config> catalogue(const Device& device, const Mainloop& loop) {
  std::vector<Config> configs;
  for (const FamilyRules& rules : families()) {
    if (!rules.runs_on(device)) continue;
    const bool has_its_own =
        (loop.decodes_b() || loop.grouping != Grouping::none) && rules.special_catalogue != nullptr;
    for (const Tiling& tiling : has_its_own ? rules.special_catalogue(loop) : rules.catalogue)
      configs.push_back({rules.family, tiling});
  }
  return configs;
}

std::vector<Config> catalogue(const Device& device) {
  std::vector<Config> configs = catalogue(device, {});
  for (const Grouping grouping : {Grouping::none, Grouping::batched, Grouping::sorted, Grouping::pairs}) {
    for (const DType a : {DType::e4m3, DType::bf16}) {
      for (const Config& config : catalogue(device, {.a = {a}, .grouping = grouping})) {
        if (!std::ranges::contains(configs, config)) configs.push_back(config);
      }
    }
  }
  return configs;
}

}  // namespace matmux
