// A block's place in its thread block cluster.
#pragma once

#include "matmux/device/sm90_sm100/geometry.hpp"
#include "matmux/device/sm90_sm100/sync.cuh"

namespace matmux::sm90_sm100 {

/// Ranks run along M, then along N, then over the splits of K. The blocks of one split form a multicast
/// group.
template <StageGeometry G>
struct Cluster {
  static constexpr u32 kM = G.tiling.cluster_m;
  static constexpr u32 kN = G.tiling.cluster_n;
  static constexpr u32 kGroup = G.multicast_size();
  static constexpr u32 kSize = G.cluster_size();

  static MATMUX_DEVICE u32 rank() { return blockIdx.x % kSize; }
  static MATMUX_DEVICE u32 m() { return blockIdx.x % kM; }
  static MATMUX_DEVICE u32 n() { return blockIdx.x / kM % kN; }
  static MATMUX_DEVICE u32 split() { return rank() / kGroup; }

  static MATMUX_DEVICE u32 rank_of(u32 m, u32 n, u32 split) { return m + kM * n + kGroup * split; }

  // Multicast masks: the ranks that need the same lines of an operand as this block.
  static MATMUX_DEVICE u16 sharers_of_a() {
    return ((1U << kGroup) - 1) / ((1U << kM) - 1) << rank_of(m(), 0, split());
  }
  static MATMUX_DEVICE u16 sharers_of_b() { return ((1U << kM) - 1) << rank_of(0, n(), split()); }
};

}  // namespace matmux::sm90_sm100
