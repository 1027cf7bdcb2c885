#include <algorithm>

#include "matmux/device/sm80/params.hpp"
#include "plan/family.hpp"

namespace matmux {
namespace {

constexpr Tiling kWide{.m = 64, .n = 64, .k = 32};
constexpr Tiling kNarrow{.m = 16, .n = 16, .k = 128};

std::int64_t tiles(const Tiling& t, const Problem& p) { return ceil_div(p.m, t.m) * ceil_div(p.n, t.n); }

std::string_view refusal(const Tiling& t, const Problem& /*problem*/) {
  return t == kWide || t == kNarrow ? "" : "the family's tiles are 64x64x32 and 16x16x128, with no options";
}

Schedule schedule(const Tiling& t, const Problem& p, const Device& /*device*/) {
  return {.blocks = std::min(tiles(t, p), kMaxExtent), .threads = sm80::kGeneralThreads, .box_n = t.n};
}

/// Rough: it has only to rank the two tiles, and to lose to any tensor-core kernel.
double estimate_us(const Tiling& t, const Schedule& /*schedule*/, const Problem& p, const Device& device) {
  constexpr double launch_us = 10;
  const double step_us = t == kWide ? 1.5 : 1.3;
  return launch_us + double(ceil_div(tiles(t, p), device.units)) * double(ceil_div(p.k, t.k) + 1) * step_us;
}

}  // namespace

FamilyRules sm80_general_rules() {
  const auto runs_on = [](const Device& d) { return d.platform == Platform::cuda && d.architecture >= 80; };
  return {Family::sm80_general, "sm80_general", "sm80",   runs_on,
          {kWide, kNarrow},     refusal,        schedule, estimate_us};
}

}  // namespace matmux
