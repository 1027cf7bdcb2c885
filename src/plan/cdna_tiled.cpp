#include <algorithm>
#include <cmath>

#include "matmux/device/cdna/geometry.hpp"
#include "plan/family.hpp"

namespace matmux {
namespace {

// Each fits in gfx942's 64 KiB of LDS. The last is for small M.
constexpr Tiling kTilings[] = {{.m = 256, .n = 256, .k = 128, .stages = 1},
                               {.m = 128, .n = 128, .k = 128, .stages = 2},
                               {.m = 64, .n = 64, .k = 256, .stages = 2},
                               {.m = 16, .n = 64, .k = 256, .stages = 2}};

std::int64_t k_tile(const Tiling& t, const Problem& p) { return t.k / size_of(p.a.type); }

std::int64_t tiles(const Config& config, const Problem& p) {
  return ceil_div(p.m, config.tiling.m) * ceil_div(p.n, config.tiling.n) * std::max(config.planes, 1);
}

std::string_view refusal(const Tiling& t, const Problem& p) {
  if (std::find(std::begin(kTilings), std::end(kTilings), t) == std::end(kTilings)) {
    return "the family's tiles are 256x256x128-stages1, and with stages2 128x128x128, 64x64x256 and "
           "16x64x256";
  }
  return t.m == 256 && p.block_scaled() ? "the scaled sums do not fit in registers" : "";
}

Schedule schedule(const Config& config, const Problem& p, const Device& /*device*/) {
  return {.blocks = std::min(tiles(config, p), kMaxExtent),
          .threads = simt::kThreads,
          .shared_bytes = cdna::Geometry{config.tiling}.shared_bytes(),
          .box_n = config.tiling.n,
          .stages = config.tiling.stages,
          .split_depth = split_depth(config, k_tile(config.tiling, p), p)};
}

/// A step takes a soft maximum of its instructions, its loads and their latency. The rates of instructions
/// and of memory are the data sheets'. The rest are guesses, since nothing has been timed on this hardware.
double estimate_us(const Config& config, const Schedule& schedule, const Problem& p, const Device& device) {
  constexpr double launch_us = 5;
  constexpr double latency_us = 0.6;
  constexpr double cycles_per_us = 2000;
  constexpr double loaded_bytes_per_us = 32 * cycles_per_us;
  constexpr double gathered_per_us = 4 * cycles_per_us;
  const Tiling& t = config.tiling;
  const auto depth = double(k_tile(t, p));
  const DType staged = cdna::staged_type(p.a.type, p.b.type, device.architecture);
  const int products_per_cycle =
      staged == DType::f32 ? 128 : (device.architecture == 950 ? 4096 : 2048) / size_of(staged);
  const auto load_us = [&](const Operand& operand, int lines) {
    return operand.layout == Layout::k_major ? lines * t.k / loaded_bytes_per_us
                                             : latency_us + lines * depth / gathered_per_us;
  };
  const double step_us = std::hypot(t.m * t.n * depth / (products_per_cycle * cycles_per_us),
                                    load_us(p.a, t.m) + load_us(p.b, t.n), latency_us);
  const auto waves = double(ceil_div(tiles(config, p), device.units));
  const double chip_us = waves * (double(schedule.split_depth) / depth + 2) * step_us;
  const double operand_bytes = double(p.m + p.n) * double(p.k) * size_of(p.a.type);
  return launch_us + std::hypot(chip_us, operand_bytes / memory_bytes_per_us(device));
}

}  // namespace

FamilyRules cdna_tiled_rules() {
  const auto runs_on = [](const Device& d) {
    return d.platform == Platform::hip && (d.architecture == 942 || d.architecture == 950);
  };
  return {.family = Family::cdna_tiled,
          .name = "cdna_tiled",
          .backend = "cdna",
          .source = {"cdna/tiled.cuh", "cdna::Tiled"},
          .runs_on = runs_on,
          .features = {Feature::block_scales, Feature::gated, Feature::limit},
          .catalogue = {std::begin(kTilings), std::end(kTilings)},
          .refusal = refusal,
          .k_tile = k_tile,
          .schedule = schedule,
          .estimate_us = estimate_us};
}

}  // namespace matmux
