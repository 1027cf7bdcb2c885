// This folder holds what the Hopper and Blackwell kernels share: TMA, mbarriers, clusters, the load pipeline
// and the tile scheduler. This file sizes a stage of that pipeline, for the kernels and the planner alike.
#pragma once

#include "matmux/device/common/kernel_spec.hpp"

namespace matmux::sm90_sm100 {

constexpr int kWarpgroup = 128;
/// A "K block" is this many bytes of K. It is one row of the 128-byte swizzle, and for 8-bit types also the
/// interval between promotions to FP32.
constexpr int kBlockBytes = 128;
constexpr int kSwizzleRows = 8;  ///< The swizzle repeats after this many rows, so boxes start at multiples.
constexpr int kChunkLines = 64;  ///< An MN-major operand is loaded in boxes of this many lines.
constexpr int kMaxStages = 30;
constexpr int kMaxConsumers = 4;
constexpr int kSideWarps = 3;  ///< The producer warps that bring what TMA cannot: scales, and gathered rows.
constexpr int kGatherWarps = 2;  ///< of those
constexpr int kBarrierBytes = (2 * kMaxStages + kMaxConsumers + 2) * 8;
constexpr int kSharedPerSm = 228 * 1024;
constexpr int kSharedReservedPerBlock = 1024;

/// A Tiling in the terms of the matrix instruction. "Rows" is its A side, which has a fixed height, and
/// "cols" its B side, which is flexible. They are M and N, or N and M where the tiling is swapped.
struct StageGeometry {
  Tiling tiling;
  Mainloop loop;
  int rows;
  int cols;
  int k_blocks;  ///< in a stage
  int halves;    ///< 2 where a tile takes lines from both the gate and the up of b

  MATMUX_FN constexpr StageGeometry(const Tiling& t, const Mainloop& l)
      : tiling(t),
        loop(l),
        rows(t.swap ? t.n : t.m),
        cols(t.swap ? t.m : t.n),
        k_blocks(t.k / kBlockBytes),
        halves(l.gated ? 2 : 1) {}

  /// For the geometries that derive from this one, as the argument of a shared template.
  [[nodiscard]] MATMUX_FN constexpr StageGeometry stage() const { return *this; }

  [[nodiscard]] MATMUX_FN constexpr int multicast_size() const { return tiling.cluster_m * tiling.cluster_n; }
  [[nodiscard]] MATMUX_FN constexpr int cluster_size() const { return multicast_size() * tiling.split_k; }
  /// The elements in a K block.
  [[nodiscard]] MATMUX_FN constexpr int block_depth() const { return kBlockBytes / size_of(loop.a.type); }

  [[nodiscard]] MATMUX_FN constexpr int gather_warps() const {
    return loop.grouping == Grouping::gathered ? kGatherWarps : 0;
  }
  [[nodiscard]] MATMUX_FN constexpr int scale_warps() const {
    return loop.block_scaled() ? kSideWarps - gather_warps() : 0;
  }

  /// The most lines of b that are sure to share a block scale, wherever the tile lies.
  [[nodiscard]] MATMUX_FN constexpr int scale_granule() const {
    const bool is_sized_at_launch = tiling.swap && tiling.stages == 0;
    int lines = is_sized_at_launch ? kSwizzleRows : kScaleBlock;
    while (tiling.n / halves % lines != 0) lines /= 2;
    return lines;
  }

  /// A K block's scales: one for each row of a, then one for each granule of b.
  [[nodiscard]] MATMUX_FN constexpr int scale_floats() const {
    return loop.block_scaled() ? round_up(tiling.m + tiling.n / scale_granule(), 4) : 0;
  }

  // A b that is decoded comes in units of 16 lines by 128 of K, also where it is plain bytes.
  [[nodiscard]] MATMUX_FN constexpr int k_units() const { return k_blocks / size_of(loop.a.type); }
  [[nodiscard]] MATMUX_FN constexpr int unit_bytes() const {
    return loop.b.packing.is_packed() ? loop.b.packing.unit_bytes() : kUnitRows * kUnitDepth;
  }

  /// What a stage holds of so many lines of b.
  [[nodiscard]] MATMUX_FN constexpr int b_bytes(int lines) const {
    return loop.decodes_b() ? lines / kUnitRows * unit_bytes() * k_units() : lines * tiling.k;
  }

  /// Stages start where the swizzle does.
  [[nodiscard]] MATMUX_FN constexpr int stage_bytes(int loaded_rows) const {
    return cols * tiling.k + round_up(b_bytes(loaded_rows), kSwizzleRows * kBlockBytes);
  }
  [[nodiscard]] MATMUX_FN constexpr int stage_scale_bytes() const { return k_blocks * scale_floats() * 4; }

  /// The shared memory that a block may fill with data. The stages' scales come at the end of the data, and
  /// the barriers after it.
  [[nodiscard]] MATMUX_FN constexpr int data_budget() const {
    return kSharedPerSm / tiling.blocks_per_sm - kSharedReservedPerBlock - kBarrierBytes;
  }
};

/// The bytes of one result, for a store by TMA.
MATMUX_FN constexpr int staged_size(Store store) {
  return store == Store::staged_bytes ? 1 : store == Store::staged_words ? 4 : 2;
}

}  // namespace matmux::sm90_sm100
