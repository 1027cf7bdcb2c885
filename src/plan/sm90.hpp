// What the two Hopper families share in planning.
#pragma once

#include "matmux/device/sm90/geometry.hpp"
#include "plan/sm90_sm100.hpp"

namespace matmux::sm90 {

inline bool runs_on(const Device& device) {
  return device.platform == Platform::cuda && device.architecture == 90;
}

/// What rules a tiling out in both families. A Geometry may be made from one that passes.
std::string_view common_refusal(const Tiling& t, const Problem& p);

/// The loads of tiles that are `box_n` wide. Each block of a multicast group loads a slice, and receives them
/// all.
inline TmaSchedule tma_schedule(const Tiling& t, std::int64_t blocks, int box_n, const Problem& p,
                                const Device& device) {
  return {.a_lines = box_m(t, p),
          .b_lines = box_n,
          .a_box = box_m(t, p) / t.cluster_n,
          .b_box = box_n / t.cluster_m / (p.has_halves() ? 2 : 1),
          .step_us = memory_step_us({t, p.mainloop()}, blocks, box_n, device)};
}

/// What a tiling's box of b is a multiple of, in each half and each block's slice.
inline int box_unit_of_b(const Problem& p) {
  return p.mainloop().decodes_b() ? kUnitRows : p.b.layout == Layout::mn_major ? kChunkLines : kSwizzleRows;
}

/// Every tiling of both families adds K's products in the same order, unless it splits K.
std::string_view invariance_refusal(const Config& config, const Problem& p);

/// How many clusters run at once, with an SM for each block.
int clusters_on_own_sms(const Geometry& g, const Device& device);

/// How many clusters make a wave.
int clusters_per_wave(const Geometry& g, const Device& device);

/// The cost model. `tail_us` is what a block spends on a tile after its last wgmma.
double estimate_us(const Config& config, const Schedule& schedule, double tail_us, const Problem& p,
                   const Device& device);

/// Decoded weights and groups have a cost model of their own, which takes the place of all of estimate_us().
inline bool is_decoded_or_grouped(const Problem& p) {
  return p.mainloop().decodes_b() || p.grouping != Grouping::none;
}
double decoded_or_grouped_us(const Config& config, const Schedule& schedule, const Problem& p,
                             const Device& device);

/// The sums in a tile, in thousands.
inline double tile_kilo_elements(const Tiling& t, const Schedule& schedule, const Problem& p) {
  return double(t.swap || t.split_k == 1 ? min<std::int64_t>(t.m, p.m) : t.m) * schedule.box_n / 1e3;
}

}  // namespace matmux::sm90
