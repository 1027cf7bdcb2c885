// Threads, tensor memory and shared memory of the Blackwell kernel. Kernel and planner both read them here.
#pragma once

#include "matmux/device/sm90_sm100/geometry.hpp"

namespace matmux::sm100 {

using namespace sm90_sm100;

/// The lanes of tensor memory (TMEM). A lane holds a row of a block's sums, which one thread of a warpgroup
/// reads.
constexpr int kLanes = 128;
constexpr int kTmemCols = 512;
constexpr int kWarpLanes = 32;
constexpr int kMostAccumulators = 4;
constexpr int kMostStoreWarps = 8;

/// What a block keeps in shared memory beside the pipeline's barriers.
struct alignas(16) Signals {
  u64 accumulators[kMostAccumulators][2];  ///< barriers: full, and empty
  u64 residuals[kMostStoreWarps];          ///< barriers
  u32 tmem_address;                        ///< the address of the block's columns
};

/// A Tiling in tcgen05's terms: "rows" is the side that takes the lanes, "cols" the flexible side. A cluster
/// is a pair of blocks, which have rows of their own and share their columns.
///
/// Shared memory holds the pipeline, the store's buffers, its tables and the Signals; and at its end the
/// stages' scales and the pipeline's barriers.
struct Geometry {
  StageGeometry tile;   ///< what a block multiplies
  StageGeometry loads;  ///< what it loads: of a pair's columns, half
  Store store;
  int blocks;  ///< that share an instruction
  int halves;  ///< of b that the columns come from

  MATMUX_FN constexpr Geometry(const Tiling& t, const Mainloop& l, Store way)
      : tile(t, l),
        loads({.m = t.m / t.cluster_n, .n = t.n / t.cluster_m, .k = t.k, .swap = t.swap}, l),
        store(way),
        blocks(tile.multicast_size()),
        halves(t.swap ? 1 : tile.halves) {}

  /// The tensor cores take only powers of two as scales. So each K block gets an accumulator of its own,
  /// which is then scaled and added in registers.
  [[nodiscard]] MATMUX_FN constexpr bool promotes() const { return tile.loop.block_scaled(); }
  [[nodiscard]] MATMUX_FN constexpr int accumulators() const { return promotes() ? kMostAccumulators : 2; }

  [[nodiscard]] MATMUX_FN constexpr int allocated_cols() const {
    int count = 32;
    while (count < accumulators() * tile.cols) count *= 2;
    return count;
  }

  [[nodiscard]] MATMUX_FN constexpr int out_cols() const { return tile.cols / halves; }

  /// Under swiglu, each block of a pair brings a run of gates and then their ups.
  [[nodiscard]] MATMUX_FN constexpr int run_cols() const {
    return halves == 1 ? tile.cols : loads.cols / halves;
  }

  /// A subtile is the columns that a warpgroup reads, finishes and stores in one turn.
  [[nodiscard]] MATMUX_FN constexpr int subtile_cols() const {
    const bool wants_narrow = promotes() || (store == Store::rows && (tile.tiling.swap || halves > 1));
    return wants_narrow || run_cols() % 32 != 0 ? 16 : 32;
  }
  [[nodiscard]] MATMUX_FN constexpr int subtiles() const { return out_cols() / subtile_cols(); }
  [[nodiscard]] MATMUX_FN constexpr int groups() const { return min(subtiles(), kMostStoreWarps / 4); }
  [[nodiscard]] MATMUX_FN constexpr int turns() const { return ceil_div(subtiles(), groups()); }

  /// After the warps that store, one loads the operands, one issues the instructions, and others load any
  /// block scales.
  [[nodiscard]] MATMUX_FN constexpr int store_warps() const { return 4 * groups(); }
  [[nodiscard]] MATMUX_FN constexpr int threads() const {
    return 32 * (store_warps() + 2 + tile.scale_warps());
  }

  // Store::rows: a warpgroup lays a subtile out as c is. The padding spreads its stores over all banks.
  [[nodiscard]] MATMUX_FN constexpr int region_pitch() const {
    return tile.tiling.swap ? kLanes : halves * subtile_cols() + 4;
  }
  [[nodiscard]] MATMUX_FN constexpr int region_bytes() const {
    return (tile.tiling.swap ? subtile_cols() : kLanes) * region_pitch() * 4;
  }

  // The staged stores: a box is a warp's part of a subtile. A residual arrives whole, before the sums.
  [[nodiscard]] MATMUX_FN constexpr int out_size() const { return staged_size(store); }
  [[nodiscard]] MATMUX_FN constexpr int box_bytes() const { return kWarpLanes * subtile_cols() * out_size(); }
  [[nodiscard]] MATMUX_FN constexpr int buffered_boxes() const {
    return store == Store::staged_residual ? turns() : min(turns(), 4096 / box_bytes());
  }

  [[nodiscard]] MATMUX_FN constexpr int buffer_bytes() const {
    return store == Store::rows ? groups() * region_bytes() : store_warps() * buffered_boxes() * box_bytes();
  }
  [[nodiscard]] MATMUX_FN constexpr int table_bytes() const {
    return store == Store::rows ? 0 : tile.cols * 8;
  }

  // A block loads `rows` lines for its lanes. An instruction reads all 128 whatever was loaded, so the last
  // stage needs memory behind it.
  [[nodiscard]] MATMUX_FN constexpr int bytes_behind_pipeline(int rows) const {
    return max(buffer_bytes() + table_bytes() + int{sizeof(Signals)},
               (kLanes - rows - loads.cols) * kBlockBytes);
  }
  [[nodiscard]] MATMUX_FN constexpr int stage_bytes(int rows) const {
    return loads.stage_bytes(rows) + tile.stage_scale_bytes();
  }
  [[nodiscard]] MATMUX_FN constexpr int stages(int rows) const {
    return min((tile.data_budget() - bytes_behind_pipeline(rows)) / stage_bytes(rows), kMaxStages);
  }

  /// A block may ask for more shared memory than it needs. That keeps more than blocks_per_sm blocks off an
  /// SM, whose tensor memory is divided among only so many.
  [[nodiscard]] MATMUX_FN constexpr int data_bytes(int rows) const {
    return max(stages(rows) * stage_bytes(rows) + bytes_behind_pipeline(rows),
               kSharedPerSm / (tile.tiling.blocks_per_sm + 1));
  }
};

}  // namespace matmux::sm100
