#include "plan/sm90.hpp"

#include <algorithm>

namespace matmux::sm90 {
namespace {

constexpr int kLargestCluster = 8;

/// A cluster lies within one GPC, and those hold unequal numbers of SMs, so some cluster sizes cannot use the
/// whole chip. These are cuOccupancyMaxActiveClusters' answers on H100 and H200, by size.
constexpr int kUsableOf132[kLargestCluster + 1] = {0, 132, 132, 117, 120, 110, 102, 105, 120};

// The cost model's constants are a least-squares fit to the logs of `matmux tune` on an H200.
constexpr double kTensorClocksPerUs = 1610;  ///< below the nominal clock, for the power limit
constexpr double kWaitClocks = 81;           ///< from a stage's last wgmma to the next one's first
constexpr double kPromotionClocks = 59;
constexpr double kSmBytesPerUs = 137e3;
constexpr double kRoundTripUs = 1.2;       ///< from a stage's release until it is full again
constexpr double kPeerRoundTripUs = 0.26;  ///< further, where a multicast waits for every block
constexpr double kL2BytesPerUs = 180e6;    ///< not a limit, but the clocks that the traffic's power costs
constexpr double kIdleSmPenalty = 0.063;   ///< few SMs cannot keep the memory busy
constexpr double kLaunchUs = 0.3;
constexpr double kMulticastUs = 0.23;
constexpr double kCrowding = 1.8;     ///< where clusters fit only by sharing SMs
constexpr double kTailInTurns = 0.2;  ///< the share of a store that the other warpgroup does not hide

/// What block scales cost a K block. Reading them takes shared memory's time from wgmma, and promotion must
/// first form their products.
struct ScaleClocks {
  double reading, forming;
};

ScaleClocks scale_clocks(const Geometry& g) {
  if (!g.loop.block_scaled()) return {};
  const int scales = g.tiling.swap ? g.cols / 4 : g.cols / g.scale_granule();
  return {16 + 2.9 * scales, g.tiling.swap ? 2.6 * scales : 2 + 5.1 * scales};
}

std::string_view shape_refusal(const Tiling& t, DType input) {
  const int rows = t.swap ? t.n : t.m;
  const int cols = t.swap ? t.m : t.n;
  if (rows < kMmaRows || rows > 4 * kMmaRows || rows % kMmaRows != 0) {
    return "the tile's M (its N when swapped) must be 64, 128, 192 or 256";
  }
  if (cols < 8 || (cols > 208 && cols != 256) || cols % 8 != 0) {
    return "the tile's N (its M when swapped) must be 256, or a multiple of 8 up to 208";
  }
  if (input == DType::i8 && cols > 32 && cols % 16 != 0)
    return "an integer wgmma wider than 32 is a multiple of 16";
  if (t.k != kBlockBytes && t.k != 2 * kBlockBytes && t.k != 4 * kBlockBytes && t.k != 8 * kBlockBytes)
    return "the tile's K must be 128, 256, 512 or 1024 bytes";
  if (std::min({t.cluster_m, t.cluster_n, t.split_k}) < 1 ||
      1.0 * t.cluster_m * t.cluster_n * t.split_k > kLargestCluster) {
    return "a cluster, with its splits of K, holds from 1 to 8 blocks";
  }
  return t.blocks_per_sm == 1 || t.blocks_per_sm == 2 ? "" : "an SM takes one or two blocks";
}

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

std::string_view grouping_refusal(const Tiling& t, const Problem& p) {
  if (p.grouping == Grouping::gathered) {
    const Geometry g(t, p.mainloop());
    if (t.m > (g.consumers > 2 ? 96 : g.producer_registers() < 56 ? 144 : 160))
      return "the gathering warps have no registers for so many rows";
    if (t.cluster_n > 1) return "gathered rows cannot be multicast";
    if (p.a.layout != Layout::k_major || p.k * size_of(p.a.type) % 16 != 0 || p.k >= 1 << 28)
      return "gathered rows must be K-major, a multiple of 16 bytes, and under 2^28 long";
    if (p.b.block_scaled && !p.a.block_scaled && !p.mainloop().decodes_b())
      return "gathered rows must bring block scales if b has them";
  }
  if (lists_tiles(p.grouping) && !batches_rows(p.grouping) && p.a.layout != Layout::k_major)
    return "a group may start at any row, so a must be K-major";
  if (goes_by_pairs(p.grouping) && (!t.swap || t.m != 8 || t.cluster_m * t.cluster_n > 1))
    return "a pair has one row, so its tile is swapped, 8 high, and shares nothing";
  if (p.mainloop().quantizes_a() && (p.k % 4 != 0 || size_of(p.wide_a) != 2))
    return "a pair's row is quantised four 16-bit values at a time";
  if (p.grouping == Grouping::summed_pairs && t.split_k > p.top_k) return "a split would have no pair";
  return {};
}

}  // namespace

std::string_view invariance_refusal(const Config& config, const Problem& p) {
  // Decoding takes the SMs' time, so a narrow weight needs twice the blocks that its rows would give.
  constexpr std::int64_t widest_split = std::int64_t{132} * kMmaRows, shallowest_split = 1024;
  const bool is_split = p.mainloop().decodes_b() && p.grouping <= Grouping::batched && p.n <= widest_split &&
                        p.k >= shallowest_split;
  const Tiling& t = config.tiling;
  if (config.planes > 1 || t.slices > 1) return "a batch-invariant sum takes neither planes nor slices";
  if (is_split)
    return t.split_k == 2 && t.k == 2 * kBlockBytes
               ? ""
               : "batch invariance cuts this K in two, at a multiple of 256 bytes";
  return t.split_k == 1 ? "" : "batch invariance does not split this K";
}

std::string_view common_refusal(const Tiling& t, const Problem& p) {
  if (const std::string_view why = operand_refusal(p); !why.empty()) return why;
  if (const std::string_view why = shape_refusal(t, p.a.type); !why.empty()) return why;
  const bool decodes = p.mainloop().decodes_b();
  if (!decodes && t.slices != 1) return "only a b that is decoded takes slices";
  if (const std::string_view why = decodes ? decoding_refusal(t, p) : ""; !why.empty()) return why;
  if (const std::string_view why = grouping_refusal(t, p); !why.empty()) return why;
  const Geometry g(t, p.mainloop());
  const int box_unit_of_a = p.a.layout == Layout::mn_major ? kChunkLines : kSwizzleRows;
  if (t.m % (t.cluster_n * box_unit_of_a) != 0 || t.n % (t.cluster_m * g.halves * box_unit_of_b(p)) != 0)
    return "each box that TMA loads must be a multiple of 8 lines: 16 where it is decoded, and 64 where it "
           "is MN-major";
  return g.registers_needed() > g.consumer_registers() ? "the accumulators do not fit in registers" : "";
}

int clusters_on_own_sms(const Geometry& g, const Device& device) {
  return std::max(device.units * kUsableOf132[g.cluster_size()] / 132 / g.cluster_size(), 1);
}

int clusters_per_wave(const Geometry& g, const Device& device) {
  return g.tiling.blocks_per_sm == 1 ? clusters_on_own_sms(g, device)
                                     : std::max(device.units / g.cluster_size(), 1);
}

double estimate_us(const Config& config, const Schedule& schedule, double tail_us, const Problem& p,
                   const Device& device) {
  const Tiling& t = config.tiling;
  const Geometry g(t, p.mainloop());
  const std::int64_t cluster_tiles = ceil_div(p.m, t.m * t.cluster_m) *
                                     ceil_div(p.n, schedule.box_n * t.cluster_n) * std::max(config.planes, 1);
  const std::int64_t waves = ceil_div(cluster_tiles, clusters_per_wave(g, device));
  const std::int64_t steps = schedule.split_depth / step_depth(t, p);
  const bool is_crowded =
      t.blocks_per_sm > 1 && g.cluster_size() > 2 && cluster_tiles > clusters_on_own_sms(g, device);
  // Blocks that share an SM hide each other's latencies.
  const auto sharers = double(std::min<std::int64_t>(waves, t.blocks_per_sm));

  // One step of one block. Tile waste counts in full: wgmma takes as long on rows that are dropped. A narrow
  // wgmma is bound by reading its 64 rows from shared memory.
  const auto a_rows = double(t.cluster_n == 1 ? std::min<std::int64_t>(t.m, p.m) : t.m);
  const double stage_bytes = (a_rows + schedule.box_n) * t.k;
  const double mma_tile_clocks = g.k_blocks * std::max(2.0 * g.cols, 80.0 + g.cols);
  const ScaleClocks scales = scale_clocks(g);
  const double tensor_us =
      g.rows / double{kMmaRows} * (mma_tile_clocks + g.k_blocks * scales.reading) / kTensorClocksPerUs;
  const double pause_clocks = kWaitClocks + (g.promotes ? kPromotionClocks + g.k_blocks * scales.forming : 0);
  const double consumer_us =
      t.turns ? 0 : g.mma_tiles * (mma_tile_clocks + pause_clocks) / kTensorClocksPerUs / sharers;
  const double round_trip_us = kRoundTripUs + (g.multicast_size() > 1 ? kPeerRoundTripUs : 0);
  const double refill_us = steps > schedule.stages ? round_trip_us / schedule.stages / sharers : 0;
  const double step_us = soft_max({tensor_us, consumer_us, stage_bytes / kSmBytesPerUs, refill_us}, 6) *
                         (is_crowded ? kCrowding : 1);

  const double l2_bytes = double(cluster_tiles * steps) * g.cluster_size() *
                          (a_rows / t.cluster_n + double(schedule.box_n) / t.cluster_m) * t.k;
  const double last_tail_us = tail_us / sharers;
  const double chip_us = double(waves * steps) * step_us +
                         double(waves - 1) * last_tail_us * (t.turns ? kTailInTurns : 1) +
                         l2_bytes / kL2BytesPerUs;
  const double memory_bytes =
      double(p.m + p.n) * double(p.k) * size_of(p.a.type) + double(p.m * p.c_cols() * size_of(p.ops.out));
  const double idle_per_busy =
      std::max(double(device.units * waves) / double(cluster_tiles * g.cluster_size()) - 1, 0.0);
  const double memory_us = memory_bytes * (1 + kIdleSmPenalty * idle_per_busy) / memory_bytes_per_us(device);

  const double start_us = kLaunchUs + (g.multicast_size() > 1 ? kMulticastUs : 0);
  // Clusters that share their SMs reach their sums together, and then have nothing to hide them behind.
  const double end_us = t.split_k > 1 ? tail_us : last_tail_us;
  return start_us + soft_max({chip_us, memory_us}, 2.7) + end_us;
}

}  // namespace matmux::sm90
