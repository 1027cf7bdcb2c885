// How Hopper's two families plan for a b that they decode in registers.
#include <algorithm>
#include <cmath>

#include "plan/packing.hpp"
#include "plan/sm90.hpp"

namespace matmux::sm90 {
namespace {

// The constants are a least-squares fit to timings of every config on an H100.
constexpr double kClocksPerUs = 1700;
constexpr double kNarrowestWgmmaClocks = 16;
constexpr double kLoneWarpgroupStall = 1.4;  ///< A scheduler with one warp cannot hide that warp's latencies.
constexpr double kSmBytesPerUs = 110e3;
constexpr double kL2BytesPerUs = 5.5e6;
constexpr double kRoundTripUs = 1.2;
constexpr double kLaunchUs = 1;

/// The instructions that a warp issues for a unit.
double issue_slots(const Geometry& g) {
  if (g.promotes) return 110 + g.cols / 2.0;
  switch (g.loop.b.packing.format) {
    case Format::plain: return 170;
    case Format::lossless: return 130;
    case Format::nvfp4: return 170;
    default: return 155;
  }
}

}  // namespace

std::string_view decoding_refusal(const Tiling& t, const Problem& p) {
  if (!t.swap || t.turns)
    return "b is decoded into wgmma's rows, so the tiling must swap, and cannot take turns";
  if (p.a.layout != Layout::k_major || p.b.layout != Layout::k_major)
    return "both operands must be K-major where b is decoded";
  if (p.a.block_scaled || (p.b.block_scaled && p.a.type != DType::bf16))
    return "where b is decoded, only it may have block scales, and only BF16 has the range for them";
  if (t.slices < 1 || t.slices > kMaxConsumers) return "a block has at most four consumer warpgroups";
  const Geometry g(t, p.mainloop());
  if (g.consumers > kMaxConsumers) return "a block has at most four consumer warpgroups";
  if (g.k_blocks % (size_of(p.a.type) * t.slices) != 0 || g.chunks() % 2 != 0)
    return "each slice of a stage must be whole units of 128 along K, and an even number of chunks";
  if (p.has_halves() && p.b.packing.is_packed() && p.c_cols() % kUnitRows != 0)
    return "the second half of b starts inside a unit";
  return {};
}

double decoding_estimate_us(const Config& config, const Schedule& schedule, double tail_us, const Problem& p,
                            const Device& device) {
  const Tiling& t = config.tiling;
  const Geometry g(t, p.mainloop());
  const double cluster_tiles = likely_tile_rows(p, cluster_rows(t)) *
                               double(ceil_div(p.n, schedule.box_n * t.cluster_n)) *
                               std::max(config.planes, 1);
  const auto waves = std::ceil(cluster_tiles / clusters_per_wave(g, device));
  const double steps = double(schedule.split_depth) / double(step_depth(t, p)) *
                       (p.grouping == Grouping::summed_pairs ? double(ceil_div(p.top_k, t.split_k)) : 1);

  const double units = g.rows / double{kMmaRows} * g.k_blocks / size_of(p.a.type);
  const double tensor_clocks = 4.0 * size_of(p.a.type) * std::max(g.cols / 2.0, kNarrowestWgmmaClocks);
  const double issue_clocks =
      (g.loop.decodes_b() ? issue_slots(g) : 80) * (g.consumers > 1 ? 1 : kLoneWarpgroupStall);
  const double a_bytes = double(schedule.tma->a_lines) * t.k;
  const double step_us = soft_max({units * soft_max({tensor_clocks, issue_clocks}, 3) / kClocksPerUs,
                                   (a_bytes + g.b_bytes(schedule.box_n)) / kSmBytesPerUs,
                                   steps > schedule.stages ? kRoundTripUs / schedule.stages : 0},
                                  6);
  const double chip_us = waves * steps * step_us + (waves - 1) * tail_us;
  const double l2_us = double(cluster_tiles) * steps * g.cluster_size() *
                       (a_bytes / t.cluster_n + double(g.b_bytes(schedule.box_n)) / t.cluster_m) /
                       kL2BytesPerUs;
  const double memory_us =
      likely_matrices(p) * double(p.n) * double(p.k) * bytes_per_element(p.b) / memory_bytes_per_us(device);
  return kLaunchUs + soft_max({chip_us, l2_us, memory_us}, 3) + tail_us;
}

}  // namespace matmux::sm90
