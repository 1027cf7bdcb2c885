#include "plan/cpu_blocked.hpp"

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

std::int64_t k_tile(const Tiling& t, const Problem& /*problem*/) { return t.k; }

Schedule schedule(const Config& config, const Problem& p, const Device& device) {
  const Tiling& t = config.tiling;
  return {.blocks = ceil_div(p.m, t.m) * ceil_div(p.c_cols(), t.n) * std::max(config.planes, 1),
          .threads = device.units,
          .box_n = t.n,
          .split_depth = split_depth(config, t.k, p)};
}

/// A tile widens its part of each operand, and memory is slow to start on each short run that it reads.
double estimate_us(const Config& config, const Schedule& schedule, const Problem& p, const Device& device) {
  constexpr double products_per_us = 50e3;
  constexpr double widened_per_us = 12e3;
  constexpr double run_start = 256;  // as so many elements
  constexpr double gather_penalty = 8;
  const Tiling& t = config.tiling;
  const std::int64_t rows = std::min<std::int64_t>(t.m, p.m);
  const std::int64_t cols = std::min<std::int64_t>(t.n, p.n);
  const auto widen = [&](std::int64_t lines, const Operand& operand) {
    if (operand.layout == Layout::strided) return double(lines) * gather_penalty;
    return operand.layout == Layout::mn_major ? double(lines) + run_start
                                              : double(lines) * (1 + run_start / t.k);
  };
  const bool takes_dots = rows <= cpu::kMostDottedRows && p.b.layout != Layout::mn_major;
  const double per_k = double(rows * (takes_dots ? cols : round_up(cols, 64))) / products_per_us +
                       (widen(rows, p.a) + widen(cols, p.b) * (takes_dots ? 0.5 : 1)) / widened_per_us;
  return double(ceil_div(schedule.blocks, device.units)) * double(std::min(schedule.split_depth, p.k) + 64) *
         per_k * (p.is_gated() ? 2 : 1);
}

}  // namespace

FamilyRules cpu_blocked_rules() {
  const auto runs_on = [](const Device& d) { return d.platform == Platform::cpu; };
  const std::vector<Tiling> tiles = {{.m = 8, .n = 32, .k = 4096},   {.m = 8, .n = 128, .k = 4096},
                                     {.m = 8, .n = 512, .k = 128},   {.m = 96, .n = 64, .k = 1024},
                                     {.m = 192, .n = 256, .k = 256}, {.m = 516, .n = 256, .k = 256}};
  return {.family = Family::cpu_blocked,
          .name = "cpu_blocked",
          .backend = "cpu",
          .runs_on = runs_on,
          .features = {Feature::block_scales, Feature::gated, Feature::packed_weights, Feature::mixed_types,
                       Feature::limit, Feature::interleaved, Feature::groups},
          .catalogue = tiles,
          .refusal = refusal,
          .k_tile = k_tile,
          .invariance_refusal = [](const Config& config, const Problem&) -> std::string_view {
            return config.splits() > 1 ? "a batch-invariant sum is not split" : "";
          },
          .schedule = schedule,
          .estimate_us = estimate_us};
}

}  // namespace matmux
