#include <algorithm>
#include <cmath>

#include "matmux/device/sm80/params.hpp"
#include "plan/family.hpp"
#include "plan/groups.hpp"

namespace matmux {
namespace {

constexpr Tiling kTilings[] = {{.m = 128, .n = 128, .k = 128},
                               {.m = 128, .n = 128, .k = 64},
                               {.m = 64, .n = 64, .k = 64},
                               {.m = 16, .n = 64, .k = 128}};

std::int64_t k_tile(const Tiling& t, const Problem& p) {
  return sm80::GeneralGeometry{t}.depth(p.mainloop().multiplied_type());
}

std::int64_t tiles(const Config& config, const Problem& p) {
  return most_tile_rows(p, config.tiling.m) * ceil_div(p.n, config.tiling.n) * std::max(config.planes, 1);
}

std::string_view refusal(const Tiling& t, const Problem& p) {
  if (std::find(std::begin(kTilings), std::end(kTilings), t) == std::end(kTilings)) {
    return "the family's tiles are 128x128x128, 128x128x64, 64x64x64 and 16x64x128, with no options";
  }
  if (t.m == 128 && t.k == 128 && (p.a.layout != Layout::k_major || p.b.layout != Layout::k_major)) {
    return "so deep a step of unaligned operands does not fit in registers";
  }
  if (t.m == 128 && p.b.packing.is_packed() && t.k != 128)
    return "so shallow a step decodes every word twice";
  if (t.m == 128 && p.block_scaled()) return "the scaled sums do not fit in registers";
  return {};
}

/// Without a split, every tiling adds K's products one after another. But block scales multiply each step's
/// sum.
std::string_view invariance_refusal(const Config& config, const Problem& p) {
  if (config.splits() > 1) return "a batch-invariant sum is not split";
  return p.block_scaled() && config.tiling.k != 64 ? "batch invariance applies block scales every 64 bytes"
                                                   : "";
}

Schedule schedule(const Config& config, const Problem& p, const Device& /*device*/) {
  return {.blocks = std::min(tiles(config, p), kMaxExtent),
          .threads = simt::kThreads,
          .shared_bytes = sm80::GeneralGeometry{config.tiling}.shared_bytes(),
          .box_n = config.tiling.n,
          .split_depth = split_depth(config, k_tile(config.tiling, p), p)};
}

/// A step takes the longer of its arithmetic and its loads, and no less than the latency that a block cannot
/// hide.
double estimate_us(const Config& config, const Schedule& schedule, const Problem& p, const Device& device) {
  constexpr double launch_us = 6;
  constexpr double barrier_us = 0.15;
  constexpr double latency_us = 0.7;
  const Tiling& t = config.tiling;
  const auto depth = double(k_tile(t, p));
  const double products_per_us =
      p.mainloop().multiplied_type() == DType::f32 && !p.mainloop().tf32
          ? 150e3
          : 1000e3 * 2 / size_of(sm80::GeneralGeometry::shared_type(p.mainloop().multiplied_type()));
  const auto load_us = [&](const Operand& operand, int lines) {
    const double elements_per_us = operand.packing.is_packed()         ? 15e3 * depth / kHalfDepth
                                   : operand.layout == Layout::k_major ? 60e3 / size_of(operand.type)
                                   : operand.layout == Layout::strided ? 8e3
                                                                       : 12e3;
    return lines * depth / elements_per_us;
  };
  const double work_us =
      barrier_us + std::max(t.m * t.n * depth / products_per_us, load_us(p.a, t.m) + load_us(p.b, t.n));
  const auto waves = std::ceil(likely_tile_rows(p, t.m) * double(ceil_div(p.n, t.n)) *
                               std::max(config.planes, 1) / device.units);
  const double sharers = std::min(waves, t.m == 128 ? 1.0 : 3.0);
  return launch_us +
         waves * (double(schedule.split_depth) / depth + 3) * std::max(work_us, latency_us / sharers);
}

}  // namespace

FamilyRules sm80_general_rules() {
  const auto runs_on = [](const Device& d) { return d.platform == Platform::cuda && d.architecture >= 80; };
  return {.family = Family::sm80_general,
          .name = "sm80_general",
          .backend = "sm80",
          .source = {"sm80/general.cuh", "sm80::General"},
          .runs_on = runs_on,
          .features = {Feature::block_scales, Feature::gated, Feature::packed_weights, Feature::mixed_types,
                       Feature::limit, Feature::interleaved, Feature::groups},
          .catalogue = {std::begin(kTilings), std::end(kTilings)},
          .refusal = refusal,
          .blocks_per_unit = 3,
          .k_tile = k_tile,
          .invariance_refusal = invariance_refusal,
          .schedule = schedule,
          .estimate_us = estimate_us};
}

}  // namespace matmux
