// A block's place in its cluster, and its warps' roles.
#pragma once

#include "matmux/device/sm90/geometry.hpp"
#include "matmux/device/sm90/sync.cuh"

namespace matmux::sm90 {

/// Ranks run along M, then N, then the splits of K. The blocks of one split are a multicast group.
template <Geometry G>
struct Cluster {
  static constexpr u32 kM = G.tiling.cluster_m;
  static constexpr u32 kN = G.tiling.cluster_n;
  static constexpr u32 kGroup = G.multicast_size();
  static constexpr u32 kSize = G.cluster_size();

  static MATMUX_DEVICE u32 index() { return blockIdx.x / kSize; }
  static MATMUX_DEVICE u32 count() { return gridDim.x / kSize; }

  static MATMUX_DEVICE u32 m() { return blockIdx.x % kM; }
  static MATMUX_DEVICE u32 n() { return blockIdx.x / kM % kN; }
  static MATMUX_DEVICE u32 split() { return blockIdx.x % kSize / kGroup; }

  static MATMUX_DEVICE u32 rank_of(u32 m, u32 n, u32 split) { return m + kM * n + kGroup * split; }

  // Masks of the ranks that need the same rows of an operand as this block.
  static MATMUX_DEVICE u16 sharers_of_a() {
    return ((1U << kGroup) - 1) / ((1U << kM) - 1) << rank_of(m(), 0, split());
  }
  static MATMUX_DEVICE u16 sharers_of_b() { return ((1U << kM) - 1) << rank_of(0, n(), split()); }
};

/// Runs `consume(index)` in each consumer warpgroup, and `produce(index)` in the warps after them.
template <Geometry G, class Produce, class Consume>
MATMUX_DEVICE void specialise(const Produce& produce, const Consume& consume) {
  const u32 warp = warp_index();
  if (warp / 4 == G.consumers) {
    if constexpr (G.rebalances()) give_up_registers<G.producer_registers()>();
    produce(warp % 4);
  } else {
    if constexpr (G.rebalances()) claim_registers<G.consumer_registers()>();
    consume(warp / 4);
  }
}

}  // namespace matmux::sm90
