#include "plan/sm90.hpp"

namespace matmux {
namespace {

using namespace sm90;

std::vector<Tiling> make_catalogue() {
  std::vector<Tiling> tilings;
  const auto add = [&](Tiling tiling, std::initializer_list<int> splits) {
    for (const int split : splits) tilings.emplace_back(tiling).split_k = split;
  };
  for (const int m : {8, 16, 32}) {
    add({.m = m, .n = 64, .k = 512, .swap = true}, {1, 2, 3, 4, 8});
    add({.m = m, .n = 64, .k = 256, .swap = true, .blocks_per_sm = 2}, {1, 2});
    add({.m = m, .n = 128, .k = 256, .swap = true}, {1});
    add({.m = m, .n = 128, .k = 256, .swap = true, .blocks_per_sm = 2}, {1});
  }
  add({.m = 32, .n = 64, .k = 256, .swap = true, .blocks_per_sm = 2}, {8});
  add({.m = 64, .n = 64, .k = 256, .swap = true}, {1, 2, 3, 4, 8});
  add({.m = 64, .n = 128, .k = 256, .swap = true}, {1, 4});
  add({.m = 64, .n = 128, .k = 256, .swap = true, .cluster_n = 2}, {1});
  add({.m = 64, .n = 128, .k = 128, .swap = true, .blocks_per_sm = 2}, {1, 2, 4});
  // Beyond decode, the family serves products that have too few tiles to fill the chip.
  for (const int m : {104, 128}) {
    add({.m = m, .n = 64, .k = 256, .swap = true}, {1, 2, 3});
    add({.m = m, .n = 128, .k = 128, .swap = true}, {2, 3, 4, 8});
  }
  add({.m = 104, .n = 192, .k = 128, .swap = true, .cluster_m = 2}, {2, 4});
  add({.m = 160, .n = 128, .k = 128, .swap = true}, {2, 4});
  add({.m = 128, .n = 80, .k = 128}, {2, 4});
  add({.m = 128, .n = 144, .k = 128}, {2});
  add({.m = 128, .n = 160, .k = 128, .cluster_m = 2}, {2, 4});
  return tilings;
}

std::string_view refusal(const Tiling& t, const Problem& p) {
  if (const std::string_view refusal = operand_refusal(p); !refusal.empty()) return refusal;
  if (const std::string_view refusal = tile_refusal(t); !refusal.empty()) return refusal;
  if (t.stages != 0) return "the family sizes its own pipeline, and takes no stages";
  const SkinnyGeometry g(t);
  if (g.data_bytes(t.n, 2) > g.data_budget()) return "two stages do not fit in shared memory";
  const std::int64_t steps = k_steps(t, p);
  if (ceil_div(steps, ceil_div(steps, t.split_k)) != t.split_k) return "a split of K would be empty";
  if (1.0 * double(ceil_div(p.m, t.m) + t.cluster_m) * double(ceil_div(p.n, t.n) + t.cluster_n) * t.split_k >
      0x1p30) {
    return "the grid would have too many blocks";
  }
  return {};
}

/// Takes the fewest waves that the tile allows, then narrows the box until those waves are full.
Schedule schedule(const Tiling& t, const Problem& p, const Device& device) {
  const SkinnyGeometry g(t);
  const std::int64_t clusters = clusters_per_wave(g, device);
  const std::int64_t tiles_m = ceil_div(p.m, t.m * t.cluster_m);
  const std::int64_t waves = ceil_div(tiles_m * ceil_div(p.n, t.n * t.cluster_n), clusters);
  const std::int64_t even_share = ceil_div(p.n, waves * clusters / tiles_m * t.cluster_n);
  const int box = t.swap ? static_cast<int>(round_up(even_share, kSwizzleRows * t.cluster_m)) : t.n;
  const auto stages =
      static_cast<int>(lesser<std::int64_t>(g.most_stages(box), ceil_div(k_steps(t, p), t.split_k)));
  return {.blocks = tiles_m * ceil_div(p.n, box * t.cluster_n) * g.cluster_size(),
          .threads = g.threads(),
          .shared_bytes = g.data_bytes(box, stages) + kBarrierBytes,
          .box_n = box,
          .stages = stages};
}

double estimate(const Tiling& t, const Schedule& s, const Problem& p, const Device& device) {
  const double sums = tile_kilo_elements(t, s, p);
  const double store_us = 0.97 + 0.17 * sums;
  const double reduce_us = t.split_k > 1 ? 0.9 + 0.05 * sums : 0;
  return estimate_us(Geometry(t), s, store_us + reduce_us, p, device);
}

}  // namespace

FamilyRules sm90_skinny_rules() {
  return {Family::sm90_skinny, "sm90_skinny", "sm90", runs_on, make_catalogue(), refusal, schedule, estimate};
}

}  // namespace matmux
