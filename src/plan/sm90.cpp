#include "plan/sm90.hpp"

#include <algorithm>
#include <cmath>

namespace matmux::sm90 {
namespace {

constexpr int kLargestCluster = 8;

/// A cluster lies within one GPC, and those hold unequal numbers of SMs, so some cluster sizes cannot use the
/// whole chip. These are cuOccupancyMaxActiveClusters' answers on H100 and H200, by size.
constexpr int kUsableOf132[kLargestCluster + 1] = {0, 132, 132, 117, 120, 110, 102, 105, 120};

int clusters_on_own_sms(const Geometry& g, const Device& device) {
  return std::max(device.units * kUsableOf132[g.cluster_size()] / 132 / g.cluster_size(), 1);
}

// The cost model's constants are a least-squares fit to the logs of `matmux tune` on an H200.
constexpr double kTensorClocksPerUs = 1410;  ///< below the nominal clock: FP8 products run at the power limit
constexpr double kWaitClocks = 175;          ///< from a stage's last wgmma to the next one's first
constexpr double kSmBytesPerUs = 111e3;
constexpr double kRoundTripUs = 1.1;     ///< from a stage's release until it is full again
constexpr double kL2BytesPerUs = 180e6;  ///< not a limit, but the clocks that the traffic's power costs
constexpr double kMemoryEfficiency = 0.95;
constexpr double kLaunchUs = 0.8;
constexpr double kMulticastUs = 0.35;
constexpr double kCrowding = 1.8;  ///< where clusters fit only by sharing SMs
constexpr double kTypicalGbPerS = 3000;

/// The largest of several limits, and somewhat more where others come close to it.
double soft_max(std::initializer_list<double> limits, double sharpness) {
  double sum = 0;
  for (const double limit : limits) sum += std::pow(limit, sharpness);
  return std::pow(sum, 1 / sharpness);
}

}  // namespace

std::string_view operand_refusal(const Problem& p) {
  constexpr std::int64_t largest_extent = kMaxExtent - 4096;      // so that a tile's far corner fits an int
  constexpr std::int64_t largest_output = std::int64_t{1} << 36;  // so that the count of blocks does
  if (p.a.type != DType::e4m3 || p.b.type != DType::e4m3) return "a and b must be e4m3";
  if (p.m == 0 || p.n == 0 || p.k == 0) return "the product is empty";
  if (p.a.layout == Layout::strided) return "a must be contiguous along K";
  if (p.b.layout == Layout::strided) return "b must be contiguous along K, which is to say stored (N,K)";
  if (p.a.layout != Layout::aligned || p.b.layout != Layout::aligned) {
    return "TMA needs a's and b's addresses and strides to be multiples of 16 bytes";
  }
  if (std::max({p.m, p.n, p.k}) > largest_extent || p.m * p.n > largest_output) {
    return "the problem is too large for 32-bit tile coordinates";
  }
  return {};
}

std::string_view tile_refusal(const Tiling& t) {
  const int rows = t.swap ? t.n : t.m;
  const int cols = t.swap ? t.m : t.n;
  if (rows < kSlabRows || rows > 4 * kSlabRows || rows % kSlabRows != 0) {
    return "the tile's M (its N when swapped) must be 64, 128, 192 or 256";
  }
  if (cols < 8 || cols > 208 || cols % 8 != 0)
    return "the tile's N (its M when swapped) must be a multiple of 8 up to 208";
  if (t.k != kBlockK && t.k != 2 * kBlockK && t.k != 4 * kBlockK)
    return "the tile's K must be 128, 256 or 512";
  if (std::min({t.cluster_m, t.cluster_n, t.split_k}) < 1 ||
      1.0 * t.cluster_m * t.cluster_n * t.split_k > kLargestCluster) {
    return "a cluster, with its splits of K, holds from 1 to 8 blocks";
  }
  if (t.m % (t.cluster_n * kSwizzleRows) != 0 || t.n % (t.cluster_m * kSwizzleRows) != 0) {
    return "a multicast slice must be a multiple of 8 rows";
  }
  if (t.blocks_per_sm != 1 && t.blocks_per_sm != 2) return "an SM takes one or two blocks";
  const Geometry g(t);
  if (g.registers_needed() > g.consumer_registers()) return "the accumulators do not fit in registers";
  return {};
}

int clusters_per_wave(const Geometry& g, const Device& device) {
  return g.tiling.blocks_per_sm == 1 ? clusters_on_own_sms(g, device)
                                     : std::max(device.units / g.cluster_size(), 1);
}

double estimate_us(const Geometry& g, const Schedule& schedule, double tail_us, const Problem& p,
                   const Device& device) {
  const Tiling& t = g.tiling;
  const std::int64_t cluster_tiles =
      ceil_div(p.m, t.m * t.cluster_m) * ceil_div(p.n, schedule.box_n * t.cluster_n);
  const std::int64_t waves = ceil_div(cluster_tiles, clusters_per_wave(g, device));
  const std::int64_t steps = ceil_div(k_steps(t, p), t.split_k);
  const bool is_crowded =
      t.blocks_per_sm > 1 && g.cluster_size() > 2 && cluster_tiles > clusters_on_own_sms(g, device);
  // Blocks that share an SM hide each other's latencies.
  const auto sharers = double(std::min<std::int64_t>(waves, t.blocks_per_sm));

  // One step of one block. Tile waste counts in full: wgmma takes as long on rows that are dropped. A narrow
  // wgmma is bound by reading its 64 rows from shared memory.
  const auto a_rows = double(t.cluster_n == 1 ? std::min<std::int64_t>(t.m, p.m) : t.m);
  const double stage_bytes = (a_rows + schedule.box_n) * t.k;
  const double slab_clocks = g.k_blocks * std::max(2.0 * g.cols, 64.0 + g.cols);
  const double tensor_us = g.consumers * g.slabs * slab_clocks / kTensorClocksPerUs;
  const double consumer_us = g.slabs * (slab_clocks + kWaitClocks) / kTensorClocksPerUs / sharers;
  const double refill_us = steps > schedule.stages ? kRoundTripUs / schedule.stages / sharers : 0;
  const double step_us = soft_max({tensor_us, consumer_us, stage_bytes / kSmBytesPerUs, refill_us}, 6) *
                         (is_crowded ? kCrowding : 1);

  const double l2_bytes = double(cluster_tiles * steps) * g.cluster_size() *
                          (a_rows / t.cluster_n + double(schedule.box_n) / t.cluster_m) * t.k;
  const double last_tail_us = tail_us / sharers;
  const double chip_us =
      double(waves) * (double(steps) * step_us + last_tail_us) - last_tail_us + l2_bytes / kL2BytesPerUs;
  const double memory_bytes = double(p.m + p.n) * double(p.k) + double(p.m * p.n * size_of(p.c.type));
  const double memory_us =
      memory_bytes /
      ((device.memory_gb_per_s > 0 ? device.memory_gb_per_s : kTypicalGbPerS) * 1e3 * kMemoryEfficiency);

  const double start_us = kLaunchUs + (g.multicast_size() > 1 ? kMulticastUs : 0);
  return start_us + soft_max({chip_us, memory_us}, 3) + last_tail_us;
}

}  // namespace matmux::sm90
