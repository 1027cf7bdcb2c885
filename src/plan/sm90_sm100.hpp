// What the Hopper and Blackwell families share in planning: the rules of TMA, and the raster order.
#pragma once

#include "matmux/device/sm90_sm100/geometry.hpp"
#include "plan/family.hpp"
#include "plan/groups.hpp"

namespace matmux::sm90_sm100 {

/// The elements of K in a stage.
inline std::int64_t step_depth(const Tiling& t, const Problem& p) { return t.k / size_of(p.a.type); }

/// What rules a problem out, whatever the tiling.
std::string_view operand_refusal(const Problem& p);

/// The fastest way in which a persistent kernel can write a problem's c.
Store fastest_store(const Problem& p);

/// A raster group is as much of a as L2 keeps, but never so little that a wave of tiles is far from square.
int raster_group(const Tiling& t, const Problem& p);

/// The lines of a in a tile. A lone short tile loads only those that exist, and is then a whole box, whose
/// tensor map the kernel prefetches.
inline int box_m(const Tiling& t, const Problem& p) {
  return t.cluster_n == 1 && p.a.layout == Layout::k_major ? static_cast<int>(min<std::int64_t>(t.m, p.m))
                                                           : t.m;
}

/// The largest of several limits, and somewhat more where others come close to it.
double soft_max(std::initializer_list<double> limits, double sharpness);

/// See TmaSchedule::step_us.
inline double memory_step_us(const StageGeometry& g, std::int64_t blocks, int box_n, const Device& device) {
  const std::int64_t running = min<std::int64_t>(blocks, std::int64_t{device.units} * g.tiling.blocks_per_sm);
  return double(running * g.b_bytes(box_n)) / memory_bytes_per_us(device);
}

}  // namespace matmux::sm90_sm100
