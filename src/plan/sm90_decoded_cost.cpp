// Hopper's cost model for weights that are decoded in registers, and for groups. What sets them apart from
// dense products is that an SM's instructions can be the limit, and that the number of tiles is a matter of
// chance.
#include <algorithm>
#include <cmath>

#include "plan/packing.hpp"
#include "plan/sm90.hpp"

namespace matmux::sm90 {
namespace {

// The constants are fitted to timings of the best configs on an H200, on twelve dense layers and five layers
// of experts. Those for 8-bit weights and for the memory are estimates.
constexpr double kClocksPerUs = 1700;

// The clocks to decode a unit.
constexpr double kInt4Clocks = 119;
constexpr double kFp4Clocks = 170;
constexpr double kLosslessClocks = 238;
constexpr double kByteClocks = 250;
constexpr double kInt4ToFp8Clocks = 147;

// A K step.
constexpr double kStageClocks = 106;        ///< of each warpgroup's barriers and addresses
constexpr double kDecodeOverlap = 1.86;     ///< How sharply the longer of decoding and multiplying wins.
constexpr double kChunkLatency = 115;       ///< the clocks that a lone warpgroup idles between two chunks
constexpr double kLoneDecodeShare = 0.894;  ///< of its decoding, which its own wgmma does not hide
constexpr double kNarrowWgmmaClocks = 137;  ///< to read its 64 rows from shared memory
constexpr double kPromotionClocks = 161;
constexpr double kSwappedScaleClocks = 0.714;  ///< for each column
constexpr double kWarpgroupOverlap = 6.51;
constexpr double kSmBytesPerUs = 109e3;
constexpr double kGatheredBytesPerUs = 27.5e3;
constexpr double kRoundTripUs = 0.85;  ///< from a stage's release until its first bytes are back
constexpr double kRefillBytesPerUs = 59.9e3;
constexpr double kEarlyChunks = 0.234;   ///< A decoder needs a stage so long before it multiplies with it.
constexpr double kL2BytesPerUs = 543e6;  ///< not a limit, but the clocks that the traffic's power costs

// A tile's start and end.
constexpr double kTileUs = 0.418;
constexpr double kTileClocksPerValue = 12.2;
constexpr double kBlockUs = 2.45;        ///< from a block's start until its first stage is full
constexpr double kSharedSumUs = 0.0358;  ///< for each thousand sums that go through shared memory
constexpr double kClusterUs = 0.389;
constexpr double kClusterSumUs = 0.0349;
constexpr double kHiddenShare = 0.474;  ///< of these pauses, left where another block or warpgroup fills them

// The launch.
constexpr double kLaunchUs = 0.838;
constexpr double kFullSmUs = 0.273;  ///< further, where the next launch cannot start beside this one
constexpr double kSharedSmCost =
    1.02;                           ///< Launches that overlap may give one SM two blocks, and another none.
constexpr double kCrowding = 1.81;  ///< where clusters fit only by sharing SMs
constexpr double kMemoryEfficiency = 0.92;
constexpr double kLastWaveShare = 0.1;  ///< of a wave's time, during which the memory is not kept busy
constexpr double kSpareTiles = 0.507;   ///< above the mean, on the busiest SM, where their number is random
constexpr double kMemoryOverlap = 2.93;

double decoding_clocks(const Mainloop& loop) {
  switch (loop.b.packing.format) {
    case Format::plain: return kByteClocks;
    case Format::lossless: return kLosslessClocks;
    case Format::int4: return is_fp8(loop.a.type) ? kInt4ToFp8Clocks : kInt4Clocks;
    default: return kFp4Clocks;
  }
}

/// One K step of one block: the clocks that it takes of its SM, and those that it takes if it has the SM to
/// itself.
struct StepClocks {
  double shared, alone;
};

StepClocks step_clocks(const Geometry& g) {
  const double mma_tiles = g.rows / double{kMmaRows};
  const double warpgroups = g.tiling.turns ? 1 : g.consumers;
  if (g.loop.decodes_b()) {
    const double units = mma_tiles * g.k_units();
    const double tensor = units * size_of(g.loop.a.type) * 2 * g.cols;
    const double issue =
        units * (decoding_clocks(g.loop) + (g.promotes ? g.cols : 0)) + kStageClocks * warpgroups;
    const double shared = soft_max({tensor, issue}, kDecodeOverlap);
    return {shared, soft_max({tensor, issue * kLoneDecodeShare}, kDecodeOverlap) / warpgroups +
                        g.chunks() * kChunkLatency};
  }
  const double scales = g.loop.block_scaled() && g.tiling.swap ? kSwappedScaleClocks * g.cols : 0;
  const double tensor = mma_tiles * g.k_blocks * std::max(2.0 * g.cols, kNarrowWgmmaClocks + g.cols);
  const double pauses =
      g.promotes ? g.mma_tiles * (kPromotionClocks + g.k_blocks * (g.cols / 2.0 + scales)) : 0;
  return {tensor, g.tiling.turns ? 0 : tensor / warpgroups + pauses + kStageClocks};
}

}  // namespace

double decoded_or_grouped_us(const Config& config, const Schedule& schedule, const Problem& p,
                             const Device& device) {
  const Tiling& t = config.tiling;
  const Geometry g(t, p.mainloop());
  const bool is_persistent = t.stages > 0, is_random = lists_tiles(p.grouping);
  const double tile_rows = likely_tile_rows(p, cluster_rows(t));
  const double clusters =
      tile_rows * double(ceil_div(p.n, schedule.box_n * t.cluster_n)) * std::max(config.planes, 1);
  const double blocks = clusters * g.cluster_size();
  const double mean_tiles = clusters / clusters_per_wave(g, device);
  const double tiles =
      is_random ? std::max(mean_tiles + kSpareTiles, 1.0) : std::ceil(mean_tiles);  // on the busiest SM
  const double sharers = std::min<double>(tiles, t.blocks_per_sm);
  const double pairs = p.grouping == Grouping::summed_pairs ? double(ceil_div(p.top_k, t.split_k)) : 1;
  const double steps = pairs * double(schedule.split_depth) / double(step_depth(t, p));

  // Warpgroups that have no rows skip their share of an unswapped tile.
  const double filled = is_random && !t.swap && !t.turns
                            ? likely_tile_rows(p, t.m / g.consumers) / (tile_rows * g.consumers * t.cluster_m)
                            : 1;
  const StepClocks clocks = step_clocks(g);
  const double a_bytes = double(schedule.tma->a_lines) * t.k, b_bytes = g.b_bytes(schedule.box_n);
  // A stage's round: it is refilled, waited for early by a decoder, and multiplied.
  const double busy_us = std::max(clocks.shared, clocks.alone / sharers) / kClocksPerUs;
  const double round_us = (kRoundTripUs + (a_bytes + b_bytes) / kRefillBytesPerUs) / sharers +
                          busy_us * (1 + (g.loop.decodes_b() ? kEarlyChunks / g.chunks() : 0));
  const double step_us =
      soft_max({filled * clocks.shared / kClocksPerUs, clocks.alone / sharers / kClocksPerUs,
                (a_bytes + b_bytes) / kSmBytesPerUs, g.gather_warps() > 0 ? a_bytes / kGatheredBytesPerUs : 0,
                is_persistent || steps > schedule.stages ? round_us / schedule.stages : 0},
               kWarpgroupOverlap);

  const double sums = std::min<double>(t.m, likely_group_rows(p)) * schedule.box_n / 1e3;
  const bool is_staged = is_persistent && fastest_store(p) != Store::rows;
  const double store_us = kTileUs * pairs + g.mma_tiles * g.cols / 2.0 * kTileClocksPerValue / kClocksPerUs +
                          (is_staged ? 0 : kSharedSumUs * sums) +
                          (t.split_k > 1 ? kClusterUs + kClusterSumUs * sums : 0);
  const double pause_us =
      (store_us + (is_persistent ? 0 : kBlockUs)) * (sharers > 1 || t.turns ? kHiddenShare : 1);
  // Large clusters cannot reach every SM, so some SMs then hold two blocks although there is only one wave.
  const bool is_crowded = t.blocks_per_sm > 1 && tiles < 2 && clusters > clusters_on_own_sms(g, device);
  const double crowding = is_crowded ? kCrowding : t.blocks_per_sm > 1 ? kSharedSmCost : 1;
  const double chip_us = tiles * steps * step_us * crowding + (tiles - 1) * pause_us +
                         blocks * steps * (a_bytes / t.cluster_n + b_bytes / t.cluster_m) / kL2BytesPerUs;

  const double rows = likely_rows(p);
  const double memory_bytes = (likely_matrices(p) * double(p.n) * bytes_per_element(p.b) +
                               rows * size_of(p.a.type) / double(g.gather_warps() > 0 ? p.top_k : 1)) *
                                  double(p.k) +
                              rows * double(p.c_cols() * size_of(p.ops.out));
  const double memory_us = memory_bytes / (kMemoryEfficiency * memory_bytes_per_us(device)) *
                           (1 + kLastWaveShare * (tiles - mean_tiles) / mean_tiles);
  const bool leaves_room =
      blocks <= device.units && schedule.shared_bytes + kSharedReservedPerBlock <= kSharedPerSm / 2;
  return kLaunchUs + (leaves_room ? 0 : kFullSmUs) + soft_max({chip_us, memory_us}, kMemoryOverlap) +
         store_us;
}

}  // namespace matmux::sm90
