#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "matmux/plan.hpp"

namespace matmux {

/// What the planner knows of a kernel family. A new family is one of these, and one line in families().
/// Its functions see Plan::kernel_problem.
struct FamilyRules {
  Family family;
  std::string_view name;
  std::string_view backend;
  bool (*runs_on)(const Device&);
  std::vector<Tiling> catalogue;
  /// Why a tiling cannot serve a problem, or nothing if it can. It takes any tiling that a user may force.
  std::string_view (*refusal)(const Tiling&, const Problem&);
  /// How many blocks it takes to keep one of the device's units busy.
  int blocks_per_unit;
  // The rest are called only for what was not refused.
  /// The unit in which K may be cut into planes. Null where the family fills only one.
  std::int64_t (*strip)(const Tiling&, const Problem&);
  Schedule (*schedule)(const Config&, const Problem&, const Device&);
  double (*estimate_us)(const Config&, const Schedule&, const Problem&, const Device&);
};

FamilyRules sm100_persistent_rules();
FamilyRules sm90_skinny_rules();
FamilyRules sm90_persistent_rules();
FamilyRules sm80_general_rules();
FamilyRules cdna_tiled_rules();
FamilyRules cpu_blocked_rules();
FamilyRules metal_matmul2d_rules();

std::span<const FamilyRules> families();
const FamilyRules& rules_of(Family family);

/// How much of K each split takes, but the last.
inline std::int64_t split_depth(const Config& config, std::int64_t strip, const Problem& p) {
  return ceil_div(ceil_div(p.k, strip), config.splits()) * strip;
}

inline double memory_bytes_per_us(const Device& device) {
  const double typical_gb_per_s = device.platform == Platform::cpu ? 20 : 3000;
  return 1e3 * (device.memory_gb_per_s > 0 ? device.memory_gb_per_s : typical_gb_per_s);
}

}  // namespace matmux
