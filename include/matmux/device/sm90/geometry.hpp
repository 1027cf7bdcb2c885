// Threads, registers and shared memory of the Hopper kernels. Kernels and planner both read them here.
#pragma once

#include "matmux/device/common/base.hpp"
#include "matmux/device/common/tiling.hpp"

namespace matmux::sm90 {

constexpr int kWarpgroup = 128;
constexpr int kSlabRows = 64;    ///< the height of one wgmma
constexpr int kBlockK = 128;     ///< one swizzled row of FP8, and the interval between FP32 promotions
constexpr int kSwizzleRows = 8;  ///< the swizzle repeats after this many rows, so boxes start at multiples
constexpr int kMaxStages = 32;
constexpr int kBarrierBytes = kMaxStages * 2 * 8;
constexpr int kSharedPerSm = 228 * 1024;
constexpr int kSharedReservedPerBlock = 1024;
constexpr int kWorkingRegisters = 24;  ///< what a consumer needs beside its accumulators

/// A Tiling in wgmma's terms: "rows" is the side that comes in slabs of 64, "cols" the flexible side.
struct Geometry {
  Tiling tiling;
  int rows;
  int cols;
  int k_blocks;   ///< in a stage of the ring
  int slabs;      ///< of each consumer
  int consumers;  ///< warpgroups that multiply

  MATMUX_FN constexpr explicit Geometry(const Tiling& t)
      : tiling(t),
        rows(t.swap ? t.n : t.m),
        cols(t.swap ? t.m : t.n),
        k_blocks(t.k / kBlockK),
        slabs(rows == 4 * kSlabRows && cols > 64 ? 2 : 1),
        consumers(rows / kSlabRows / slabs) {}

  [[nodiscard]] MATMUX_FN constexpr int multicast_size() const { return tiling.cluster_m * tiling.cluster_n; }
  [[nodiscard]] MATMUX_FN constexpr int cluster_size() const { return multicast_size() * tiling.split_k; }

  /// The FP32 sums, the short accumulators that are promoted into them, and the rest.
  [[nodiscard]] MATMUX_FN constexpr int registers_needed() const {
    return (slabs + k_blocks) * cols / 2 + kWorkingRegisters;
  }

  /// With one producer warp. Each quarter of an SM has 512 registers a lane, for its share of the warps.
  [[nodiscard]] MATMUX_FN constexpr int registers_if_equal() const {
    return lesser(512 / ceil_div((4 * consumers + 1) * tiling.blocks_per_sm, 4) / 8 * 8, 248);
  }

  /// Whether the producer is a whole warpgroup, which hands most of its registers to the consumers.
  [[nodiscard]] MATMUX_FN constexpr bool rebalances() const {
    return registers_needed() > registers_if_equal() && tiling.blocks_per_sm == 1 &&
           (consumers == 2 || consumers == 3);
  }

  [[nodiscard]] MATMUX_FN constexpr int producer_registers() const { return consumers == 3 ? 32 : 40; }
  [[nodiscard]] MATMUX_FN constexpr int consumer_registers() const {
    return !rebalances() ? registers_if_equal() : consumers == 3 ? 160 : 232;
  }

  [[nodiscard]] MATMUX_FN constexpr int consumer_threads() const { return consumers * kWarpgroup; }
  [[nodiscard]] MATMUX_FN constexpr int threads() const {
    return consumer_threads() + (rebalances() ? kWarpgroup : 32);
  }

  [[nodiscard]] MATMUX_FN constexpr int stage_bytes(int loaded_rows) const {
    return k_blocks * (loaded_rows + cols) * kBlockK;
  }

  /// What a block may fill with data. Its barriers come after that.
  [[nodiscard]] MATMUX_FN constexpr int data_budget() const {
    return kSharedPerSm / tiling.blocks_per_sm - kSharedReservedPerBlock - kBarrierBytes;
  }
};

/// Shared memory holds the ring, then an output buffer for each consumer.
struct PersistentGeometry : Geometry {
  static constexpr int kOutputColBytes = kSlabRows * 2;  ///< one column of a slab, in a 16-bit type

  MATMUX_FN constexpr explicit PersistentGeometry(const Tiling& t) : Geometry(t) {}

  [[nodiscard]] MATMUX_FN constexpr int ring_bytes() const { return tiling.stages * stage_bytes(rows); }

  /// How many columns of a slab fit in a consumer's share of the memory that the ring leaves.
  [[nodiscard]] MATMUX_FN constexpr int spare_cols() const {
    return (data_budget() - ring_bytes()) / consumers / kOutputColBytes;
  }

  /// A piece is the part of a slab that one TMA store writes. Unswapped, its rows must be a swizzle wide.
  [[nodiscard]] MATMUX_FN constexpr int piece_cols() const {
    int width = tiling.swap ? cols : kSlabRows;
    while (width > 8 && (cols % width != 0 || width > spare_cols()))
      width = tiling.swap ? width - 8 : width / 2;
    return width;
  }

  [[nodiscard]] MATMUX_FN constexpr int pieces() const { return slabs * cols / piece_cols(); }
  [[nodiscard]] MATMUX_FN constexpr int piece_bytes() const { return piece_cols() * kOutputColBytes; }
  [[nodiscard]] MATMUX_FN constexpr int buffered_pieces() const {
    return lesser(pieces(), spare_cols() / piece_cols());
  }

  [[nodiscard]] MATMUX_FN constexpr int data_bytes() const {
    return ring_bytes() + consumers * buffered_pieces() * piece_bytes();
  }
};

/// Shared memory holds the ring, and afterwards, in its place, the block's FP32 partial sums.
struct SkinnyGeometry : Geometry {
  MATMUX_FN constexpr explicit SkinnyGeometry(const Tiling& t) : Geometry(t) {}

  [[nodiscard]] MATMUX_FN constexpr int loaded_rows(int box_n) const { return tiling.swap ? box_n : rows; }

  /// The padding spreads a warp's stores over all banks.
  [[nodiscard]] MATMUX_FN constexpr int partial_pitch() const { return tiling.swap ? rows + 4 : cols | 8; }

  /// wgmma reads whole slabs whatever was loaded, so the last stage needs memory behind it.
  [[nodiscard]] MATMUX_FN constexpr int overhang_bytes(int box_n) const {
    return greater(rows - loaded_rows(box_n) - cols, 0) * kBlockK;
  }

  [[nodiscard]] MATMUX_FN constexpr int most_stages(int box_n) const {
    return lesser((data_budget() - overhang_bytes(box_n)) / stage_bytes(loaded_rows(box_n)), kMaxStages);
  }

  [[nodiscard]] MATMUX_FN constexpr int data_bytes(int box_n, int stages) const {
    return greater(stages * stage_bytes(loaded_rows(box_n)) + overhang_bytes(box_n),
                   tiling.m * partial_pitch() * 4);
  }
};

}  // namespace matmux::sm90
