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

/// A tile converts its part of each operand, and memory is slow to start on each short run that it reads. The
/// rates are those of FP32 with AVX-512. They only have to rank the tiles, which narrower types do not
/// reorder.
double estimate_us(const Config& config, const Schedule& schedule, const Problem& p, const Device& device) {
  constexpr double products_per_us = 100e3;
  constexpr double converted_per_us = 16e3;
  constexpr double run_start = 256;  // as so many elements
  constexpr double gather_penalty = 8;
  constexpr double tile_start_us = 0.3;
  constexpr double step_start = 8;  // A step's pass over the tile's sums costs as much as so much of K.
  constexpr double l2_words = 256 << 10;
  const Tiling& t = config.tiling;
  const std::int64_t rows = ceil_div(p.m, std::max<std::int64_t>(ceil_div(p.m, t.m), 1));
  const std::int64_t cols = std::min<std::int64_t>(t.n, p.n), depth = std::min(schedule.split_depth, p.k);
  const bool streams = !p.batch_invariant &&
                       rows <= (p.b.packing.is_packed() ? cpu::kMostDecodedRows : cpu::kMostStreamedRows);
  const auto convert = [&](std::int64_t lines, const Operand& operand) {
    if (operand.layout == Layout::strided) return double(lines) * gather_penalty;
    if (operand.packing.is_packed()) return double(lines) + run_start / kUnitRows;
    return double(lines) + (operand.layout == Layout::mn_major ? run_start : 0);
  };
  // A panel of b shares L2 with the next one, which is being prefetched.
  const double cost_of_b =
      streams
          ? 0.5 * double(ceil_div(rows, cpu::kMostDecodedRows))
          : 1 + double(cols * std::min<std::int64_t>(p.batch_invariant ? cpu::kInvariantDepth : t.k, depth)) /
                    l2_words;
  const double per_k = double(rows * (streams ? cols : round_up(cols, 64))) *
                           (streams ? 1 : 1 + step_start / t.k) / products_per_us +
                       (convert(rows, p.a) + convert(cols, p.b) * cost_of_b) / converted_per_us;
  return double(ceil_div(schedule.blocks, device.units)) *
         (tile_start_us + double(depth + 64) * per_k * (p.is_gated() ? 2 : 1));
}

}  // namespace

FamilyRules cpu_blocked_rules() {
  const auto runs_on = [](const Device& d) { return d.platform == Platform::cpu; };
  const std::vector<Tiling> tiles = {{.m = 8, .n = 32, .k = 128},    {.m = 8, .n = 96, .k = 128},
                                     {.m = 8, .n = 288, .k = 128},   {.m = 8, .n = 1024, .k = 128},
                                     {.m = 8, .n = 4096, .k = 128},  {.m = 96, .n = 64, .k = 256},
                                     {.m = 192, .n = 256, .k = 256}, {.m = 516, .n = 256, .k = 256},
                                     {.m = 516, .n = 384, .k = 384}, {.m = 516, .n = 512, .k = 256}};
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
