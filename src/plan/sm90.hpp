// What the two Hopper families share in planning, in part with Blackwell's.
#pragma once

#include "matmux/device/sm90/geometry.hpp"
#include "plan/family.hpp"

namespace matmux::sm90 {

inline bool runs_on(const Device& device) {
  return device.platform == Platform::cuda && device.architecture == 90;
}

/// The elements of K in a stage.
inline std::int64_t step_depth(const Tiling& t, const Problem& p) { return t.k / size_of(p.a.type); }

/// What rules a problem out, whatever the tiling.
std::string_view operand_refusal(const Problem& p);

/// What rules a tiling out in both families. A Geometry may be made from one that passes.
std::string_view common_refusal(const Tiling& t, const Problem& p);

/// How the persistent family writes a problem's c.
Store store_for(const Problem& p);

/// A band is as much of a as L2 keeps, but never so little that a wave of tiles is far from square.
int band_height(const Tiling& t, const Problem& p);

/// The largest of several limits, and somewhat more where others come close to it.
double soft_max(std::initializer_list<double> limits, double sharpness);

/// See Schedule::step_us.
inline double memory_step_us(const Tiling& t, std::int64_t blocks, int box_n, const Device& device) {
  const std::int64_t running = lesser<std::int64_t>(blocks, std::int64_t{device.units} * t.blocks_per_sm);
  return double(running * box_n * t.k) / memory_bytes_per_us(device);
}

/// How many clusters make a wave.
int clusters_per_wave(const Geometry& g, const Device& device);

/// The cost model. `tail_us` is what a block spends on a tile after its last wgmma.
double estimate_us(const Config& config, const Schedule& schedule, double tail_us, const Problem& p,
                   const Device& device);

/// The sums in a tile, in thousands.
inline double tile_kilo_elements(const Tiling& t, const Schedule& schedule, const Problem& p) {
  return double(t.swap || t.split_k == 1 ? lesser<std::int64_t>(t.m, p.m) : t.m) * schedule.box_n / 1e3;
}

}  // namespace matmux::sm90
