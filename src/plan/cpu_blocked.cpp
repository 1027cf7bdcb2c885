#include <algorithm>

#include "plan/family.hpp"

namespace matmux {
namespace {

constexpr int kLargestSide = 4096;

std::string_view refusal(const Tiling& t, const Problem& /*problem*/) {
  const bool plain = t == Tiling{.m = t.m, .n = t.n, .k = t.k};
  const bool fits =
      std::min({t.m, t.n, t.k}) >= 1 && std::max({t.m, t.n, t.k}) <= kLargestSide && t.k % kScaleBlock == 0;
  return plain && fits
             ? ""
             : "the family takes a tile of at most 4096 a side, whose K is a multiple of 128, and no options";
}

std::int64_t strip(const Tiling& t, const Problem& /*problem*/) { return t.k; }

Schedule schedule(const Config& config, const Problem& p, const Device& device) {
  const Tiling& t = config.tiling;
  return {.blocks = ceil_div(p.m, t.m) * ceil_div(p.c_cols(), t.n) * std::max(config.planes, 1),
          .threads = device.units,
          .box_n = t.n,
          .split_depth = split_depth(config, t.k, p)};
}

/// A tile widens its part of each operand to FP32, which is cheaper while the result stays in L1.
double estimate_us(const Config& config, const Schedule& schedule, const Problem& p, const Device& device) {
  constexpr double products_per_us = 30e3;
  constexpr double widened_per_us = 8e3;
  constexpr double gather_penalty = 8;
  const Tiling& t = config.tiling;
  const auto rows = double(std::min<std::int64_t>(t.m, p.m));
  const auto cols = double(std::min<std::int64_t>(t.n, p.n));
  const auto widen = [&](double lines, const Operand& operand) {
    const bool is_gathered = operand.layout == Layout::strided || operand.layout == Layout::transposed;
    return lines * (is_gathered ? gather_penalty * (1 + 16 / std::max(lines, 1.0)) : 1);
  };
  const double spill = (rows + cols) * t.k * sizeof(float) > 64 * 1024 ? 1.5 : 1;
  const double per_k =
      rows * cols / products_per_us + spill * (widen(rows, p.a) + widen(cols, p.b)) / widened_per_us;
  return double(ceil_div(schedule.blocks, device.units)) * double(std::min(schedule.split_depth, p.k) + 64) *
         per_k * (p.is_gated() ? 2 : 1);
}

}  // namespace

FamilyRules cpu_blocked_rules() {
  const auto runs_on = [](const Device& d) { return d.platform == Platform::cpu; };
  const std::vector<Tiling> tiles = {
      {.m = 4, .n = 24, .k = 4096}, {.m = 64, .n = 48, .k = 1024}, {.m = 256, .n = 96, .k = 512}};
  return {Family::cpu_blocked, "cpu_blocked", "cpu", runs_on, tiles, refusal, 1, strip, schedule,
          estimate_us};
}

}  // namespace matmux
