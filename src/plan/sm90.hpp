// What the two Hopper families share in planning.
#pragma once

#include "matmux/device/sm90/geometry.hpp"
#include "plan/family.hpp"

namespace matmux::sm90 {

inline bool runs_on(const Device& device) {
  return device.platform == Platform::cuda && device.architecture == 90;
}

inline std::int64_t k_steps(const Tiling& t, const Problem& p) { return ceil_div(p.k, t.k); }

/// What rules out both families, whatever the tiling.
std::string_view operand_refusal(const Problem& p);

/// What rules out a tiling in both families. A Geometry may be made from one that passes.
std::string_view tile_refusal(const Tiling& t);

/// How many clusters make a wave.
int clusters_per_wave(const Geometry& g, const Device& device);

/// The cost model. `tail_us` is what a block spends on a tile after its last wgmma.
double estimate_us(const Geometry& g, const Schedule& schedule, double tail_us, const Problem& p,
                   const Device& device);

/// The elements of c in a tile, in thousands.
inline double tile_kilo_elements(const Tiling& t, const Schedule& schedule, const Problem& p) {
  return double(lesser<std::int64_t>(t.m, p.m)) * schedule.box_n / 1e3;
}

}  // namespace matmux::sm90
