#include <algorithm>

#include "matmux/device/sm100/geometry.hpp"
#include "plan/sm100.hpp"
#include "plan/sm90_sm100.hpp"

namespace matmux {
namespace sm100 {
namespace {

/// A small M gains more from boxes of b that share the SMs out evenly than from TMA's stores, which need
/// whole warps of lanes. Swapped, a gate and its up are in different warps.
Store store_for(const Config& config, const Problem& p) {
  const Tiling& t = config.tiling;
  const bool is_decode = t.swap && t.m <= 64 && t.cluster_n == 1 && !p.ops.has_residual;
  const bool needs_rows = p.hooks.has_sink || config.planes > 1 || (t.swap && p.is_gated());
  return is_decode || needs_rows ? Store::rows : fastest_store(p);
}

// These are not measured. They follow from the B200's data sheet and from Hopper's fit. They only rank.
constexpr double kClocksPerUs = 1700;
constexpr double kStepClocks = 40;        ///< for the barriers of one stage
constexpr double kPromotionClocks = 150;  ///< for the barriers and loads of one K block
constexpr double kSmBytesPerUs = 120e3;
constexpr double kRoundTripUs = 1;
constexpr double kMemoryEfficiency = 0.9;
constexpr double kLaunchUs = 1;
constexpr double kPairUs = 0.4;

std::vector<Tiling> make_catalogue() {
  std::vector<Tiling> tilings;
  const auto add = [&](std::initializer_list<int> widths, Tiling tiling) {
    for (const int width : widths) {
      (tiling.swap ? tiling.m : tiling.n) = width;
      tilings.push_back(tiling);
    }
  };
  // Swapped, the tile's height follows a small or awkward M.
  add({16, 32}, {.n = kLanes, .k = 512, .swap = true});
  add({16, 32}, {.n = kLanes, .k = 256, .swap = true, .blocks_per_sm = 2});
  add({16, 32, 48, 64}, {.n = kLanes, .k = 256, .swap = true});
  add({96, 128}, {.n = kLanes, .k = 128, .swap = true});
  add({64, 96, 128, 160, 192, 224, 256}, {.n = kLanes, .k = 128, .swap = true, .cluster_n = 2});
  add({32, 48, 64}, {.m = kLanes, .k = 256});
  add({96, 128, 192, 256}, {.m = kLanes, .k = 128});
  add({32, 64}, {.m = kLanes, .k = 256, .cluster_m = 2});
  add({96, 128, 160, 192, 224, 256}, {.m = kLanes, .k = 128, .cluster_m = 2});
  return tilings;
}

std::string_view shape_refusal(const Tiling& t) {
  const int blocks = t.swap ? t.cluster_n : t.cluster_m;
  const int cols = t.swap ? t.m : t.n;
  if ((t.swap ? t.n : t.m) != kLanes) return "the tile's M (its N when swapped) must be 128";
  if (blocks < 1 || blocks > 2 || (t.swap ? t.cluster_m : t.cluster_n) != 1)
    return "a cluster is a pair of blocks along M (along N when swapped)";
  if (cols < 16 || cols > 256 || cols % (16 * blocks) != 0)
    return "the tile's N (its M when swapped) must be a multiple of 16 up to 256, and of 32 in a pair";
  if (t.k != kBlockBytes && t.k != 2 * kBlockBytes && t.k != 4 * kBlockBytes)
    return "the tile's K must be 128, 256 or 512 bytes";
  if (t.stages != 0 || t.split_k != 1)
    return "the family sizes its own pipeline, and splits K only into planes";
  if (t.slices != 1) return "the family takes no slices";
  if (t.turns) return "the family takes no turns: its stores overlap anyway";
  if (t.blocks_per_sm != 1 && (t.blocks_per_sm != 2 || blocks > 1 || cols > 32))
    return "only single blocks up to 32 wide can share an SM, two at a time";
  return {};
}

std::string_view refusal(const Tiling& t, const Problem& p) {
  if (const std::string_view why = operand_refusal(p); !why.empty()) return why;
  if (p.a.type == DType::i8) return "the family takes no INT8";
  if (const std::string_view why = shape_refusal(t); !why.empty()) return why;
  const Geometry g(t, p.mainloop(), store_for({.tiling = t}, p));
  const int run = g.loads.cols / g.halves;
  if ((t.swap ? p.a : p.b).layout == Layout::mn_major && run % kChunkLines != 0)
    return "each box that TMA loads of a transposed operand must be a multiple of 64 lines";
  if (run % 16 != 0) return "each block's gates must be a multiple of 16 columns";
  if (g.accumulators() * g.tile.cols > kTmemCols)
    return "with block scales, a tile wider than 128 does not fit in tensor memory";
  if (std::min(g.stages(kLanes), Geometry(t, p.mainloop(), Store::rows).stages(kLanes)) < 2)
    return "two stages do not fit in shared memory";
  return {};
}

std::int64_t clusters_per_plane(const Config& config, const Device& device) {
  return std::max(
      device.units / config.tiling.cluster_m / config.tiling.cluster_n / std::max(config.planes, 1), 1);
}

/// Swapped, it takes the fewest waves that the tile allows, and then narrows the box until those are full.
int box_n(const Config& config, const Geometry& g, const Problem& p, const Device& device) {
  const Tiling& t = config.tiling;
  if (!t.swap || g.blocks > 1 || p.b.layout != Layout::k_major) return t.n;
  const std::int64_t clusters = clusters_per_plane(config, device);
  const std::int64_t tile_rows = ceil_div(p.m, t.m);
  const std::int64_t waves = ceil_div(tile_rows * ceil_div(p.n, t.n), clusters);
  const int unit = g.store == Store::rows ? kSwizzleRows * g.tile.halves : kWarpLanes;
  return static_cast<int>(round_up(ceil_div(p.n, waves * clusters / tile_rows), unit));
}

std::int64_t cluster_tiles(const Tiling& t, int box, const Problem& p) {
  return ceil_div(p.m, t.m * t.cluster_m) * ceil_div(p.n, box * t.cluster_n);
}

Schedule schedule(const Config& config, const Problem& p, const Device& device) {
  const Tiling& t = config.tiling;
  const Geometry g(t, p.mainloop(), store_for(config, p));
  const int box = box_n(config, g, p, device);
  const int rows = t.swap ? box : kLanes;
  const std::int64_t clusters = std::min(cluster_tiles(t, box, p), clusters_per_plane(config, device));
  const std::int64_t blocks = clusters * g.blocks * std::max(config.planes, 1);
  // There is no multicast: each block of a pair keeps its half of the shared operand to itself.
  const int a_lines = box_m(t, p) / t.cluster_n;
  const int b_lines = box / t.cluster_m;
  return {.blocks = blocks,
          .threads = g.threads(),
          .shared_bytes = g.data_bytes(rows) + kBarrierBytes,
          .box_n = box,
          .stages = g.stages(rows),
          .split_depth = split_depth(config, step_depth(t, p), p),
          .tma = TmaSchedule{.a_lines = a_lines,
                             .b_lines = b_lines,
                             .a_box = a_lines,
                             .b_box = b_lines / g.tile.halves,
                             .store_rows = kWarpLanes,
                             .store_cols = g.subtile_cols(),
                             .raster_group = raster_group(t, p),
                             .step_us = memory_step_us(g.tile, blocks, b_lines, device)}};
}

/// A K step takes the longest of its instructions, its loads and its promotion. A tile's store hides behind
/// the next tile's steps, unless the same warps promote those.
double estimate(const Config& config, const Schedule& s, const Problem& p, const Device& device) {
  const Tiling& t = config.tiling;
  const Geometry g(t, p.mainloop(), store_for(config, p));
  const std::int64_t tiles = cluster_tiles(t, s.box_n, p) * std::max(config.planes, 1);
  const auto waves = double(ceil_div(tiles, std::max(device.units / g.blocks, 1)));
  const std::int64_t steps = s.split_depth / step_depth(t, p);

  // A narrow instruction is bound by reading its operands from shared memory, a line a clock.
  const double tensor_clocks = std::max(2 * g.tile.cols, kLanes + g.loads.cols);
  const double promotion_clocks = g.promotes() ? kPromotionClocks + (t.swap ? 2.0 : 1.0) * g.tile.cols : 0;
  const double clocks = kStepClocks + g.tile.k_blocks * std::max(tensor_clocks, promotion_clocks);
  const std::int64_t lines = std::min<std::int64_t>(g.loads.tiling.m, p.m) + s.box_n / t.cluster_m;
  const auto stage_bytes = double(lines * t.k);
  const double step_us =
      soft_max({clocks / kClocksPerUs, stage_bytes / kSmBytesPerUs, kRoundTripUs / s.stages}, 6);

  const double store_us = 0.3 + g.turns() * (g.store == Store::rows ? 0.5 : t.swap ? 0.25 : 0.2);
  const double loop_us = double(steps) * step_us;
  const double chip_us =
      loop_us + (waves - 1) * (g.promotes() ? loop_us + store_us : std::max(loop_us, store_us));
  const double bytes =
      double(p.m + p.n) * double(p.k) * size_of(p.a.type) + double(p.m * p.c_cols() * size_of(p.ops.out));
  const double memory_us = bytes / kMemoryEfficiency / memory_bytes_per_us(device);
  return kLaunchUs + (g.blocks > 1 ? kPairUs : 0) + soft_max({chip_us, memory_us}, 3) + store_us;
}

}  // namespace
}  // namespace sm100

FamilyRules sm100_persistent_rules() {
  using namespace sm100;
  return {.family = Family::sm100_persistent,
          .name = "sm100_persistent",
          .backend = "sm100",
          .source = {"sm100/persistent.cuh", "sm100::Persistent"},
          .runs_on = runs_on,
          .features = {Feature::block_scales, Feature::gated, Feature::limit},
          .catalogue = make_catalogue(),
          .refusal = refusal,
          .store = store_for,
          .k_tile = step_depth,
          .schedule = schedule,
          .estimate_us = estimate};
}

}  // namespace matmux
