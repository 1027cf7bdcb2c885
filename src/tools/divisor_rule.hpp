#pragma once

#include <optional>

#include "matmux/matmux.hpp"

namespace matmux::tools {

/// The usual rule of thumb for Hopper FP8, as a baseline for the cost model: the widest tile up to 160 that
/// divides N, 64 rows high until there are over 1024 rows and more tiles than SMs. Empty where it has no
/// answer.
inline std::optional<Config> divisor_rule(const Problem& p, const Device& device) {
  if (p.n % 8 != 0 || p.k % 128 != 0) return std::nullopt;
  int width = 160;
  while (p.n % width != 0) width -= 8;
  const bool is_tall = p.m > 1024 && ceil_div(p.m, 64) * (p.n / width) > device.units;
  return Config{Family::sm90_persistent,
                {.m = is_tall ? 128 : 64, .n = width, .k = 128, .stages = is_tall ? 4 : 6}};
}

}  // namespace matmux::tools
