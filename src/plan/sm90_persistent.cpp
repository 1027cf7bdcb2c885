#include "plan/sm90.hpp"

namespace matmux {
namespace {

using namespace sm90;

/// The deepest useful pipeline that leaves room to stage half of a tile's output.
int stages_for(const Tiling& t) {
  const Geometry g(t);
  return lesser((g.data_budget() - t.m * t.n) / g.stage_bytes(g.rows), 10);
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
  for (const int n : {48, 64, 80, 96}) add({.m = 128, .n = n, .k = 256});
  for (const int m : {80, 96}) add({.m = m, .n = 128, .k = 256, .swap = true});
  add({.m = 80, .n = 64, .k = 256, .swap = true});
  // Swapped, the tile's height can follow an awkward M.
  for (const int m : {104, 112, 144, 160, 176, 200}) add({.m = m, .n = 128, .k = 128, .swap = true});
  for (const int m : {104, 112}) add({.m = m, .n = 192, .k = 128, .swap = true});
  // Large tiles run at the power limit, where multicast pays.
  for (const int n : {128, 144, 176, 192, 208}) add({.m = 128, .n = n, .k = 128, .cluster_m = 2});
  for (const int m : {160, 208}) add({.m = m, .n = 128, .k = 128, .swap = true, .cluster_n = 2});
  for (const int m : {104, 112, 128}) add({.m = m, .n = 256, .k = 128, .swap = true, .cluster_m = 2});
  for (const int n : {96, 112, 128}) add({.m = 256, .n = n, .k = 128, .cluster_n = 2});
  add({.m = 192, .n = 128, .k = 128, .cluster_n = 2});
  add({.m = 128, .n = 192, .k = 128});
  add({.m = 256, .n = 128, .k = 128});
  return tilings;
}

std::string_view refusal(const Tiling& t, const Problem& p) {
  if (const std::string_view refusal = operand_refusal(p); !refusal.empty()) return refusal;
  if (const std::string_view refusal = tile_refusal(t); !refusal.empty()) return refusal;
  if (t.split_k != 1 || t.blocks_per_sm != 1) return "the family takes neither split nor blocks";
  if (t.stages < 2 || t.stages > kMaxStages) return "the pipeline needs from 2 to 32 stages";
  if (PersistentGeometry(t).spare_cols() < 8) return "the stages do not fit in shared memory";
  return {};
}

/// A band is as much of a as L2 keeps, but never so little that a wave of tiles is far from square.
int band_height(const Tiling& t, const Problem& p) {
  constexpr std::int64_t resident_bytes = 16 << 20;
  constexpr std::int64_t fewest_rows = 2048;
  const std::int64_t bands = ceil_div(p.m, greater(fewest_rows, resident_bytes / p.k));
  return static_cast<int>(ceil_div(ceil_div(p.m, t.m * t.cluster_m), bands));
}

Schedule schedule(const Tiling& t, const Problem& p, const Device& device) {
  const PersistentGeometry g(t);
  const std::int64_t cluster_tiles = ceil_div(p.m, t.m * t.cluster_m) * ceil_div(p.n, t.n * t.cluster_n);
  return {.blocks = lesser<std::int64_t>(cluster_tiles, clusters_per_wave(g, device)) * g.cluster_size(),
          .threads = g.threads(),
          .shared_bytes = g.data_bytes() + kBarrierBytes,
          .box_n = t.n,
          .stages = t.stages,
          .band_height = band_height(t, p),
          // TMA writes whole units of 16 bytes.
          .stages_output = size_of(p.c.type) == 2 && p.c.layout == Layout::aligned && p.n % 8 == 0};
}

double estimate(const Tiling& t, const Schedule& s, const Problem& p, const Device& device) {
  const double us_a_thousand = s.stages_output ? 0.035 : 0.3;
  return estimate_us(Geometry(t), s, 0.7 + us_a_thousand * tile_kilo_elements(t, s, p), p, device);
}

}  // namespace

FamilyRules sm90_persistent_rules() {
  return {Family::sm90_persistent, "sm90_persistent", "sm90",   runs_on,
          make_catalogue(),        refusal,           schedule, estimate};
}

}  // namespace matmux
