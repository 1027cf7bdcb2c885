#include <algorithm>

#include "plan/family.hpp"

namespace matmux {
namespace {

constexpr int kLargestSide = 4096;

std::string_view refusal(const Tiling& t, const Problem& /*problem*/) {
  const bool plain = t == Tiling{.m = t.m, .n = t.n, .k = t.k};
  const bool fits = std::min({t.m, t.n, t.k}) >= 1 && std::max({t.m, t.n, t.k}) <= kLargestSide;
  return plain && fits ? "" : "the family takes a tile of at most 4096 a side, and no options";
}

Schedule schedule(const Tiling& t, const Problem& p, const Device& device) {
  const std::int64_t tiles = ceil_div(p.m, t.m) * ceil_div(p.n, t.n);
  return {.blocks = tiles, .threads = device.units, .box_n = t.n};
}

/// A tile widens its part of each operand to FP32, which is cheaper while the result stays in L1.
double estimate_us(const Tiling& t, const Schedule& schedule, const Problem& p, const Device& device) {
  constexpr double products_per_us = 30e3;
  constexpr double widened_per_us = 8e3;
  constexpr double gather_penalty = 8;
  const auto rows = double(std::min<std::int64_t>(t.m, p.m));
  const auto cols = double(std::min<std::int64_t>(t.n, p.n));
  const auto widen = [&](double lines, const Operand& operand) {
    return lines * (operand.layout == Layout::strided ? gather_penalty * (1 + 16 / std::max(lines, 1.0)) : 1);
  };
  const double spill = (rows + cols) * t.k * sizeof(float) > 64 * 1024 ? 1.5 : 1;
  const double per_k =
      rows * cols / products_per_us + spill * (widen(rows, p.a) + widen(cols, p.b)) / widened_per_us;
  return double(ceil_div(schedule.blocks, device.units)) * double(p.k + 64) * per_k;
}

}  // namespace

FamilyRules cpu_blocked_rules() {
  const auto runs_on = [](const Device& d) { return d.platform == Platform::cpu; };
  const std::vector<Tiling> tiles = {
      {.m = 4, .n = 24, .k = 4096}, {.m = 64, .n = 48, .k = 1024}, {.m = 256, .n = 96, .k = 512}};
  return {Family::cpu_blocked, "cpu_blocked", "cpu", runs_on, tiles, refusal, schedule, estimate_us};
}

}  // namespace matmux
