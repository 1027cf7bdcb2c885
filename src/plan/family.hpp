#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "matmux/plan.hpp"

namespace matmux {

/// What the planner knows of a kernel family. A new family is one of these, and one line in families().
struct FamilyRules {
  Family family;
  std::string_view name;
  std::string_view backend;
  bool (*runs_on)(const Device&);
  std::vector<Tiling> catalogue;
  /// Why a tiling cannot serve a problem, or nothing if it can. It takes any tiling that a user may force.
  std::string_view (*refusal)(const Tiling&, const Problem&);
  // The rest are called only for what was not refused.
  Schedule (*schedule)(const Tiling&, const Problem&, const Device&);
  double (*estimate_us)(const Tiling&, const Schedule&, const Problem&, const Device&);
};

FamilyRules sm90_skinny_rules();
FamilyRules sm90_persistent_rules();
FamilyRules sm80_general_rules();
FamilyRules cpu_blocked_rules();

std::span<const FamilyRules> families();
const FamilyRules& rules_of(Family family);

}  // namespace matmux
