#include <cmath>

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
  add({.m = 64, .n = 64, .k = 256, .swap = true}, {1, 2, 3, 4, 8});
  add({.m = 64, .n = 128, .k = 256, .swap = true}, {1});
  add({.m = 64, .n = 128, .k = 256, .swap = true, .cluster_n = 2}, {1});
  add({.m = 64, .n = 128, .k = 128, .swap = true, .blocks_per_sm = 2}, {2});
  add({.m = 64, .n = 64, .k = 256}, {2});
  add({.m = 64, .n = 80, .k = 256}, {4});
  // Beyond decode, the family serves products that have too few tiles to fill the chip.
  for (const int m : {104, 128}) {
    add({.m = m, .n = 64, .k = 256, .swap = true}, {1, 2, 3});
    add({.m = m, .n = 128, .k = 128, .swap = true}, {2, 3, 4, 8});
  }
  add({.m = 104, .n = 192, .k = 128, .swap = true, .cluster_m = 2}, {2, 4});
  add({.m = 160, .n = 128, .k = 128, .swap = true}, {2, 4});
  add({.m = 200, .n = 128, .k = 128, .swap = true}, {2});
  add({.m = 128, .n = 64, .k = 256}, {2});
  add({.m = 128, .n = 80, .k = 128}, {2, 4});
  for (const int m : {128, 256}) {
    for (const int n : {128, 144}) add({.m = m, .n = n, .k = 128}, {2});
  }
  add({.m = 128, .n = 160, .k = 128, .cluster_m = 2}, {2, 4});
  return tilings;
}

/// Collects swapped tilings, each with several splits of K.
struct Swapped {
  std::vector<Tiling> tilings;

  void operator()(Tiling tiling, std::initializer_list<int> splits = {1}) {
    tiling.swap = true;
    for (const int split : splits) tilings.emplace_back(tiling).split_k = split;
  }
};

std::vector<Tiling> for_pairs(const Mainloop& loop) {
  const int slices = loop.decodes_b() ? 2 : 1;
  Swapped add;
  add({.m = 8, .n = 64, .k = 512, .blocks_per_sm = 2, .slices = slices}, {1, 2, 4, 8});
  add({.m = 8, .n = 128, .k = 256, .blocks_per_sm = 2}, {1, 2, 4});
  // Beside the warps that quantise a, eight partial sums would spill.
  if (!loop.quantizes_a()) add({.m = 8, .n = 128, .k = 256, .blocks_per_sm = 2}, {8});
  add({.m = 8, .n = 128, .k = 512, .slices = slices}, {1, 2, 4});
  if (loop.decodes_b()) {
    add({.m = 8, .n = 64, .k = 1024, .slices = 4}, {1, 2, 4});
    add({.m = 8, .n = 128, .k = 512, .blocks_per_sm = 2}, {1, 2, 4, 8});
    add({.m = 8, .n = 192, .k = 512}, {1, 2, 4, 8});
    add({.m = 8, .n = 256, .k = 512}, {1, 2, 4, 8});
  }
  add({.m = 8, .n = 192, .k = 256}, {1, 2, 4, 8});
  add({.m = 8, .n = 256, .k = 256}, {1, 2, 4, 8});
  add({.m = 8, .n = 256, .k = loop.decodes_b() ? 256 : 128, .blocks_per_sm = 2}, {1, 2, 4, 8});
  return add.tilings;
}

std::vector<Tiling> for_groups(const Mainloop& loop) {
  Swapped add;
  for (const int m : {8, 16, 32, 64}) {
    if (loop.decodes_b()) {
      for (const int n : {128, 256}) add({.m = m, .n = n, .k = 256, .blocks_per_sm = 2});
      add({.m = m, .n = 256, .k = 256});
    } else {
      add({.m = m, .n = 64, .k = 256, .blocks_per_sm = 2});
      add({.m = m, .n = 128, .k = 128, .blocks_per_sm = 2});
    }
  }
  return add.tilings;
}

std::vector<Tiling> for_decoded_weights() {
  Swapped add;
  for (const int m : {8, 16, 32}) {
    add({.m = m, .n = 64, .k = 512, .blocks_per_sm = 2, .slices = 2}, {1, 2, 4});
    add({.m = m, .n = 128, .k = 256, .blocks_per_sm = 2}, {1, 2, 8});
    add({.m = m, .n = 128, .k = 512, .blocks_per_sm = 2}, {2});
    add({.m = m, .n = 192, .k = 256}, {1, 2, 3, 5});
    add({.m = m, .n = 192, .k = 512}, {2, 5});
    add({.m = m, .n = 256, .k = 256}, {1, 2});
    add({.m = m, .n = 256, .k = 512}, {1});
  }
  for (const int m : {64, 128}) {
    add({.m = m, .n = 64, .k = 256}, {1, 2});
    add({.m = m, .n = 128, .k = 256}, {1, 2, 3});
    add({.m = m, .n = 192, .k = 256}, {1, 2, 5});
    add({.m = m, .n = 256, .k = 256}, {1, 2});
  }
  add({.m = 64, .n = 64, .k = 256, .blocks_per_sm = 2}, {1, 2, 4});
  add({.m = 64, .n = 64, .k = 512, .slices = 2}, {2});
  add({.m = 256, .n = 128, .k = 256}, {2});
  return add.tilings;
}

std::vector<Tiling> special_catalogue(const Mainloop& loop) {
  if (goes_by_pairs(loop.grouping)) return for_pairs(loop);
  // A batch of decoded weights must be able to split K as one matrix does, for batch invariance.
  return loop.decodes_b() && loop.grouping <= Grouping::batched ? for_decoded_weights() : for_groups(loop);
}

std::string_view refusal(const Tiling& t, const Problem& p) {
  if (const std::string_view why = common_refusal(t, p); !why.empty()) return why;
  if (t.stages != 0) return "the family sizes its own pipeline, and takes no stages";
  if (t.turns) return "a block has one tile, so its warpgroups cannot take turns";
  const SkinnyGeometry g(t, p.mainloop());
  if (g.data_bytes(t.n, 2) > g.data_budget()) return "two stages do not fit in shared memory";
  if (double(most_tile_rows(p, t.m) + t.cluster_m) * double(ceil_div(p.n, t.n) + t.cluster_n) * t.split_k >
      0x1p30) {
    return "the grid would have too many blocks";
  }
  return {};
}

/// Takes the fewest waves that the tile allows, then narrows the box until those waves are full.
Schedule schedule(const Config& config, const Problem& p, const Device& device) {
  const Tiling& t = config.tiling;
  const SkinnyGeometry g(t, p.mainloop());
  const std::int64_t clusters = clusters_per_wave(g, device);
  const int planes = max(config.planes, 1);
  const std::int64_t tile_rows = std::llround(likely_tile_rows(p, cluster_rows(t))) * planes;
  const std::int64_t waves = ceil_div(tile_rows * ceil_div(p.n, t.n * t.cluster_n), clusters);
  const std::int64_t even_share = ceil_div(p.n, waves * clusters / tile_rows * t.cluster_n);
  const bool is_flexible = t.swap && p.b.layout == Layout::k_major;
  const int box =
      is_flexible ? static_cast<int>(round_up(even_share, box_unit_of_b(p) * t.cluster_m * g.halves)) : t.n;
  const bool splits_pairs = p.grouping == Grouping::summed_pairs;
  const std::int64_t depth =
      splits_pairs ? round_up(p.k, step_depth(t, p)) : split_depth(config, step_depth(t, p), p);
  const std::int64_t steps = depth / step_depth(t, p) * (splits_pairs ? ceil_div(p.top_k, t.split_k) : 1);
  const auto stages = static_cast<int>(min<std::int64_t>(g.most_stages(box), steps));
  const std::int64_t blocks =
      most_tile_rows(p, cluster_rows(t)) * planes * ceil_div(p.n, box * t.cluster_n) * g.cluster_size();
  return {.blocks = blocks,
          .threads = g.threads(),
          .shared_bytes = g.data_bytes(box, stages) + kBarrierBytes,
          .box_n = box,
          .stages = stages,
          .split_depth = depth,
          .tma = tma_schedule(t, blocks, box, p, device)};
}

double estimate(const Config& config, const Schedule& s, const Problem& p, const Device& device) {
  if (is_decoded_or_grouped(p)) return decoded_or_grouped_us(config, s, p, device);
  const double sums = tile_kilo_elements(config.tiling, s, p);
  const double store_us = 1 + (p.ops.vectorized ? 0.075 : 0.18) * sums;
  const double reduce_us = config.tiling.split_k > 1 ? 0.37 + 0.11 * sums : 0;
  // Over half of that is hidden where the next launch can start beside this one.
  const bool leaves_room = s.blocks <= device.units &&
                           Geometry(config.tiling, p.mainloop()).cluster_size() <= 4 &&
                           s.shared_bytes + kSharedReservedPerBlock <= kSharedPerSm / 2;
  // After a product whose blocks end unevenly, some SMs then get two of these blocks and others none. One
  // shape repeated does not show that, so such a config has to be clearly the faster.
  const double unevenness = leaves_room && config.tiling.blocks_per_sm > 1 ? 1.03 : 1;
  return unevenness * estimate_us(config, s, (store_us + reduce_us) * (leaves_room ? 0.45 : 1), p, device);
}

}  // namespace

FamilyRules sm90_skinny_rules() {
  return {.family = Family::sm90_skinny,
          .name = "sm90_skinny",
          .backend = "sm90",
          .source = {"sm90/skinny.cuh", "sm90::Skinny"},
          .runs_on = runs_on,
          .features = {Feature::block_scales, Feature::gated, Feature::packed_weights, Feature::mixed_types,
                       Feature::limit, Feature::interleaved, Feature::groups, Feature::pairs},
          .catalogue = make_catalogue(),
          .special_catalogue = special_catalogue,
          .refusal = refusal,
          .k_tile = step_depth,
          .invariance_refusal = invariance_refusal,
          .schedule = schedule,
          .estimate_us = estimate};
}

}  // namespace matmux
