#pragma once

#include <string>
#include <string_view>

#include "matmux/device/common/kernel_spec.hpp"

namespace matmux {

/// One kernel, short of its element types.
struct Config {
  Family family = Family::cpu_blocked;
  Tiling tiling;
  /// Split-K through a workspace. From 1 on, the kernel leaves so many planes of partial sums in scratch
  /// memory, each for a part of K, and a reducer adds them and runs the epilogue.
  int planes = 0;
  /// Operands that are not Layout::k_major are first copied to scratch memory.
  bool repack = false;

  /// The pieces that K is cut into.
  [[nodiscard]] constexpr long long splits() const {
    return static_cast<long long>(tiling.split_k) * (planes > 1 ? planes : 1);
  }

  bool operator==(const Config&) const = default;
};

std::string_view name_of(Family family);

/// Such as "sm90_persistent-256x128x128-stages4-cluster1x2". Tuning tables store configs by this name.
std::string name_of(const Config& config);

Config parse_config(std::string_view name);

}  // namespace matmux
