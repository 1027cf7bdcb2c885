#include "plan/sm90.hpp"

namespace matmux {
namespace {

using namespace sm90;

/// The deepest useful pipeline that leaves room to stage half of a tile's output. Warpgroups that take turns
/// have the time to stage it in small subtiles.
int stages_for(const Tiling& t) {
  const Geometry g(t, {});
  return min((g.data_budget() - (t.turns ? 2 * kMmaRows * kBlockBytes : t.m * t.n)) / g.stage_bytes(g.rows),
             10);
}

std::vector<Tiling> make_catalogue() {
  std::vector<Tiling> tilings;
  const auto add = [&](Tiling tiling) { tilings.emplace_back(tiling).stages = stages_for(tiling); };
  // Every width up to 160, so that the widest one that divides N is always among the candidates.
  for (const int m : {64, 128}) {
    for (int n = 8; n <= 160; n += 8) add({.m = m, .n = n, .k = 128});
  }
  // Small tiles need two K blocks a stage to hide their promotion.
  for (const int n : {32, 48, 64, 80, 128}) add({.m = 64, .n = n, .k = 256});
  for (const int n : {48, 64, 80, 96, 128}) add({.m = 128, .n = n, .k = 256});
  for (const int m : {80, 96}) add({.m = m, .n = 128, .k = 256, .swap = true});
  add({.m = 80, .n = 64, .k = 256, .swap = true});
  // Swapped, the tile's height can follow an awkward M.
  for (const int m : {104, 112, 144, 160, 176, 200}) add({.m = m, .n = 128, .k = 128, .swap = true});
  for (const int m : {104, 112}) add({.m = m, .n = 192, .k = 128, .swap = true});
  // Large tiles run at the power limit, where multicast pays.
  for (const int n : {96, 112, 128, 144, 176, 192, 208}) add({.m = 128, .n = n, .k = 128, .cluster_m = 2});
  for (const int m : {160, 208}) add({.m = m, .n = 128, .k = 128, .swap = true, .cluster_n = 2});
  for (const int m : {104, 112, 128}) add({.m = m, .n = 256, .k = 128, .swap = true, .cluster_m = 2});
  for (const int n : {96, 112, 128}) add({.m = 256, .n = n, .k = 128, .cluster_n = 2});
  add({.m = 192, .n = 128, .k = 128, .cluster_n = 2});
  for (const int n : {64, 128}) add({.m = 128, .n = n, .k = 256, .cluster_m = 2});
  add({.m = 128, .n = 128, .k = 128, .cluster_n = 2});
  add({.m = 200, .n = 128, .k = 128, .swap = true, .cluster_m = 2});
  for (const int n : {96, 128}) add({.m = 192, .n = n, .k = 128});
  add({.m = 128, .n = 192, .k = 128});
  add({.m = 256, .n = 128, .k = 128});
  // These fit only where sums need no promotion.
  add({.m = 128, .n = 256, .k = 128, .cluster_m = 2});
  add({.m = 128, .n = 256, .k = 128});
  add({.m = 256, .n = 128, .k = 128, .swap = true, .cluster_n = 2});
  for (const int n : {144, 160, 176, 192}) add({.m = 256, .n = n, .k = 128, .cluster_n = 2});
  for (const int n : {160, 192}) add({.m = 192, .n = n, .k = 128, .cluster_m = 2});
  for (const int n : {128, 160, 176, 192}) add({.m = 128, .n = n, .k = 128, .cluster_m = 2, .turns = true});
  add({.m = 160, .n = 128, .k = 128, .swap = true, .cluster_n = 2, .turns = true});
  // A stage less leaves room for the whole output, which pays where a block has many tiles.
  tilings.insert(tilings.end(), {{.m = 256, .n = 128, .k = 128, .stages = 3, .cluster_n = 2},
                                 {.m = 128, .n = 256, .k = 128, .stages = 3, .cluster_m = 2},
                                 {.m = 128, .n = 256, .k = 128, .swap = true, .stages = 3, .cluster_m = 2},
                                 {.m = 128, .n = 192, .k = 128, .stages = 4, .cluster_m = 2}});
  return tilings;
}

/// The store's buffers decide how many of these stages there are.
std::vector<Tiling> special_catalogue(const Mainloop& loop) {
  std::vector<Tiling> tilings;
  const auto add_swapped = [&](std::initializer_list<int> heights, int n, int cluster_n = 1) {
    for (const int m : heights) {
      tilings.push_back({.m = m,
                         .n = n,
                         .k = loop.decodes_b() ? 256 : 128,
                         .swap = true,
                         .stages = m < 64 ? 16 : 8,
                         .cluster_n = cluster_n});
    }
  };
  if (goes_by_pairs(loop.grouping)) return {};
  if (loop.grouping != Grouping::none) {
    add_swapped({8, 16, 32, 48, 64}, 256);
    add_swapped({8, 16, 32, 48}, 128);
  }
  if (loop.decodes_b()) {
    add_swapped({64, 112, 128, 160}, 128);
    add_swapped({112, 128, 256}, 128, 2);
    add_swapped({96, 128, 160}, 192);
    add_swapped({128}, 192, 2);
    add_swapped({80, 96, 128, 144, 160}, 256);
    add_swapped({128}, 256, 2);
  } else {
    add_swapped({80, 96, 112, 144, 160}, 256);
    add_swapped({144, 160}, 256, 2);
    add_swapped({144, 160}, 128);
    tilings.insert(tilings.end(), {{.m = 64, .n = 128, .k = 256, .stages = 4},
                                   {.m = 128, .n = 128, .k = 128, .stages = 6},
                                   {.m = 128, .n = 128, .k = 128, .stages = 6, .turns = true},
                                   {.m = 128, .n = 192, .k = 128, .stages = 4},
                                   {.m = 128, .n = 192, .k = 128, .stages = 5, .turns = true},
                                   {.m = 192, .n = 128, .k = 128, .stages = 5},
                                   {.m = 192, .n = 192, .k = 128, .stages = 4},
                                   {.m = 160, .n = 128, .k = 128, .swap = true, .stages = 5, .turns = true},
                                   {.m = 256, .n = 128, .k = 128, .stages = 4},
                                   {.m = 256, .n = 128, .k = 128, .stages = 4, .cluster_n = 2},
                                   {.m = 128, .n = 256, .k = 128, .stages = 4},
                                   {.m = 128, .n = 256, .k = 128, .stages = 4, .cluster_m = 2},
                                   {.m = 128, .n = 256, .k = 128, .stages = 4, .cluster_n = 2}});
  }
  return tilings;
}

std::string_view refusal(const Tiling& t, const Problem& p) {
  if (const std::string_view why = common_refusal(t, p); !why.empty()) return why;
  if (t.split_k != 1 || t.blocks_per_sm != 1) return "the family takes neither split nor blocks";
  if (t.turns && Geometry(t, p.mainloop()).promotes)
    return "a warpgroup that promotes needs another to fill its pauses";
  if (t.swap && p.has_halves() &&
      (!Geometry(t, p.mainloop()).pairs_gate_with_up() || fastest_store(p) == Store::rows))
    return "swapped, a gate and its up meet only in a tile that is 256 wide, with a staged store";
  if (p.hooks.has_sink && fastest_store(p) == Store::staged && !t.swap &&
      t.n % (p.has_halves() ? 32 : 16) != 0) {
    return "a sink takes its neighbours along N from blocks of 16 columns";
  }
  if (fastest_store(p) == Store::staged_bytes && !t.swap && t.n % (p.has_halves() ? 32 : 16) != 0)
    return "TMA writes FP8 in units of 16 columns";
  if (t.stages < 2 || t.stages > kMaxStages) return "the pipeline needs from 2 to 30 stages";
  if (PersistentGeometry(t, p.mainloop(), fastest_store(p)).stages < 2)
    return "two stages do not fit in shared memory";
  return {};
}

Schedule schedule(const Config& config, const Problem& p, const Device& device) {
  const Tiling& t = config.tiling;
  const PersistentGeometry g(t, p.mainloop(), fastest_store(p));
  const std::int64_t cluster_tiles = most_tile_rows(p, cluster_rows(t)) * ceil_div(p.n, t.n * t.cluster_n);
  const std::int64_t blocks =
      min<std::int64_t>(cluster_tiles, clusters_per_wave(g, device)) * g.cluster_size();
  TmaSchedule tma = tma_schedule(t, blocks, t.n, p, device);
  tma.store_rows = kMmaRows;
  tma.store_cols = g.subtile_cols();
  tma.raster_group = raster_group(t, p);
  return {.blocks = blocks,
          .threads = g.threads(),
          .shared_bytes = g.data_bytes() + kBarrierBytes,
          .box_n = t.n,
          .stages = g.stages,
          .split_depth = split_depth(config, step_depth(t, p), p),
          .tma = tma};
}

double estimate(const Config& config, const Schedule& s, const Problem& p, const Device& device) {
  if (is_decoded_or_grouped(p)) return decoded_or_grouped_us(config, s, p, device);
  const double sums = tile_kilo_elements(config.tiling, s, p);
  const PersistentGeometry g(config.tiling, p.mainloop(), fastest_store(p));
  if (g.store == Store::rows)
    return estimate_us(config, s, 0.7 + (p.ops.vectorized ? 0.14 : 0.25) * sums, p, device);
  // Subtiles that the buffer cannot hold wait for the earlier ones to leave.
  const double waiting_bytes =
      double(g.subtiles() - g.buffered_subtiles()) * g.subtile_bytes() * (g.tiling.turns ? 1 : g.consumers);
  return estimate_us(config, s, 0.5 + 0.038 * sums + 0.059 * g.subtiles() + waiting_bytes / 87e3, p, device);
}

}  // namespace

FamilyRules sm90_persistent_rules() {
  return {.family = Family::sm90_persistent,
          .name = "sm90_persistent",
          .backend = "sm90",
          .source = {"sm90/persistent.cuh", "sm90::Persistent"},
          .runs_on = runs_on,
          .features = {Feature::block_scales, Feature::gated, Feature::packed_weights, Feature::mixed_types,
                       Feature::limit, Feature::interleaved, Feature::groups},
          .catalogue = make_catalogue(),
          .special_catalogue = special_catalogue,
          .refusal = refusal,
          .store = [](const Config&, const Problem& p) { return fastest_store(p); },
          .invariance_refusal = invariance_refusal,
          .schedule = schedule,
          .estimate_us = estimate};
}

}  // namespace matmux
