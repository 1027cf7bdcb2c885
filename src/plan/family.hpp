#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "matmux/plan.hpp"

namespace matmux {

/// What a call may have beyond a plain product. A family serves a feature only once it lists it, so a
/// new feature starts out refused everywhere, by name.
enum class Feature { block_scales, gated, packed_weights, mixed_types, limit, interleaved, groups, pairs };

/// A family's kernel: a class template that takes one KernelSpec.
struct KernelSource {
  std::string_view header;  ///< under matmux/device
  std::string_view name;
};

/// All that the rest of the library knows of a kernel family. A new family is one of these, and one line in
/// families(). Its functions are given Plan::kernel_problem.
struct FamilyRules {
  Family family;
  std::string_view name;
  std::string_view backend;
  KernelSource source{};  ///< Empty where the back end does not compile from a KernelSpec.
  bool (*runs_on)(const Device&);
  std::vector<Feature> features;
  std::vector<Tiling> catalogue;
  /// Takes the place of `catalogue` for a b that is decoded, and for groups. Null where that serves them too.
  std::vector<Tiling> (*special_catalogue)(const Mainloop&) = nullptr;
  /// Why a tiling cannot serve a problem, or nothing if it can. It must cope with any tiling that a user
  /// forces.
  std::string_view (*refusal)(const Tiling&, const Problem&);
  /// How many blocks it takes to keep one of the device's units busy.
  int blocks_per_unit = 1;
  /// How the kernel writes c. Null where it always uses Store::rows.
  Store (*store)(const Config&, const Problem&) = nullptr;

  // The rest are called only for what was not refused.

  /// The elements of K in one tile of the main loop. Split-K cuts K at multiples of this, and adds the parts
  /// in ascending order. Null where the family cannot fill more than one plane of partial sums.
  std::int64_t (*k_tile)(const Tiling&, const Problem&) = nullptr;
  /// Why a config does not sum in the one order that the family keeps for these weights at every M. Null
  /// where it has no such order, and so cannot be batch-invariant.
  std::string_view (*invariance_refusal)(const Config&, const Problem&) = nullptr;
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

/// Names a feature of the problem that the family has not opted into, if there is one.
std::string_view feature_refusal(const FamilyRules& rules, const Problem& problem);

/// The part of a device's catalogue that is meant for such a main loop.
std::vector<Config> catalogue(const Device& device, const Mainloop& loop);

Store store_of(const Config& config, const Problem& problem);

/// How much of K each split takes, but the last.
inline std::int64_t split_depth(const Config& config, std::int64_t k_tile, const Problem& p) {
  return ceil_div(ceil_div(p.k, k_tile), config.splits()) * k_tile;
}

inline double memory_bytes_per_us(const Device& device) {
  const double typical_gb_per_s = device.platform == Platform::cpu ? 20 : 3000;
  return 1e3 * (device.memory_gb_per_s > 0 ? device.memory_gb_per_s : typical_gb_per_s);
}

}  // namespace matmux
