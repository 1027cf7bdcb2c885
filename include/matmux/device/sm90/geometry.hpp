// Threads, registers and shared memory of the Hopper kernels. Kernels and planner both read them here.
#pragma once

#include "matmux/device/sm90_sm100/geometry.hpp"

namespace matmux::sm90 {

using namespace sm90_sm100;

/// The height of one wgmma. An "MMA tile" is so many rows by all the columns of a block's tile.
constexpr int kMmaRows = 64;

struct Geometry : StageGeometry {
  int mma_tiles;  ///< of each consumer
  int consumers;  ///< the warpgroups that multiply
  bool promotes;  ///< Each K block is accumulated apart, and then added to the sums in FP32.

  MATMUX_FN constexpr Geometry(const Tiling& t, const Mainloop& l)
      : StageGeometry(t, l),
        mma_tiles(t.turns ? rows / kMmaRows
                  : rows == 4 * kMmaRows && (cols > 64 || (t.swap && l.gated && t.stages > 0) ||
                                             (l.decodes_b() && t.blocks_per_sm * t.slices > 1))
                      ? 2
                      : 1),
        consumers(t.turns ? 2 : rows / kMmaRows / mma_tiles * t.slices),
        promotes((l.block_scaled() && !l.decodes_b()) || (is_fp8(l.a.type) && !l.fast_accum)) {}

  /// Whether a consumer's two MMA tiles are the gates and the ups of the same columns of c. That is how a
  /// swapped tile keeps both in one thread.
  [[nodiscard]] MATMUX_FN constexpr bool pairs_gate_with_up() const {
    return tiling.swap && loop.gated && mma_tiles == 2 && tiling.stages > 0;
  }
  [[nodiscard]] MATMUX_FN constexpr int mma_tile_stride() const {
    return pairs_gate_with_up() ? rows / 2 : kMmaRows;
  }
  [[nodiscard]] MATMUX_FN constexpr int consumer_row_stride() const {
    return pairs_gate_with_up() ? kMmaRows : mma_tiles * kMmaRows;
  }

  /// How many times a stage has a decoding consumer fill its fragments.
  [[nodiscard]] MATMUX_FN constexpr int chunks() const { return k_blocks / tiling.slices * mma_tiles; }

  /// A consumer thread's accumulators, plus whatever the main loop or the epilogue needs beside them.
  [[nodiscard]] MATMUX_FN constexpr int registers_needed() const {
    const int scales = !loop.block_scaled() ? 0 : 2 + (tiling.swap ? cols / 4 : cols / scale_granule());
    const int mainloop = loop.decodes_b() ? decoding_registers() + (promotes ? cols / 2 + 2 : 0)
                                          : 24 + (promotes ? k_blocks * (cols / 2 + scales) : 0);
    const int epilogue = promotes || tiling.stages == 0 ? 64 : 40;
    return mma_tiles * cols / 2 + max(mainloop, epilogue);
  }

  /// Two sets of fragments, a unit as it was loaded, and addresses.
  [[nodiscard]] MATMUX_FN constexpr int decoding_registers() const {
    const Packing& p = loop.b.packing;
    const int loaded = p.format == Format::plain      ? 24
                       : p.format == Format::lossless ? 26
                                                      : 8 + p.header_bytes() / 32;
    return 32 + loaded + 23;
  }

  [[nodiscard]] MATMUX_FN constexpr int producer_warps() const { return 1 + gather_warps() + scale_warps(); }

  /// Each quarter of an SM has 512 registers a lane, for its share of the warps.
  [[nodiscard]] MATMUX_FN constexpr int registers_if_equal() const {
    return min(512 / ceil_div((4 * consumers + producer_warps()) * tiling.blocks_per_sm, 4) / 8 * 8, 248);
  }

  /// Whether the producers are a whole warpgroup, which hands most of its registers to the consumers.
  [[nodiscard]] MATMUX_FN constexpr bool rebalances() const {
    return registers_needed() > registers_if_equal() && tiling.blocks_per_sm == 1 &&
           (consumers == 2 || consumers == 3);
  }

  [[nodiscard]] MATMUX_FN constexpr int producer_registers() const {
    // Gathering keeps an address for every eight rows.
    return consumers == 3 ? 32 : gather_warps() > 0 && registers_needed() <= 224 ? 56 : 40;
  }
  [[nodiscard]] MATMUX_FN constexpr int consumer_registers() const {
    return !rebalances() ? registers_if_equal() : (512 - producer_registers()) / consumers / 8 * 8;
  }

  [[nodiscard]] MATMUX_FN constexpr int consumer_threads() const { return consumers * kWarpgroup; }
  [[nodiscard]] MATMUX_FN constexpr int threads() const {
    return consumer_threads() + (rebalances() ? kWarpgroup : 32 * producer_warps());
  }
};

/// Shared memory holds the pipeline, then the consumers' output buffers, then their tables of the epilogue's
/// columns.
struct PersistentGeometry : Geometry {
  Store store;
  int stages;  ///< the tiling's, or as many as leave the store its room

  MATMUX_FN constexpr PersistentGeometry(const Tiling& t, const Mainloop& l, Store way)
      : Geometry(t, l),
        store(way),
        stages(min(t.stages,
                   (data_budget() - store_bytes_needed()) / (stage_bytes(rows) + stage_scale_bytes()))) {}

  [[nodiscard]] MATMUX_FN constexpr int pipeline_bytes() const { return stages * stage_bytes(rows); }
  [[nodiscard]] MATMUX_FN constexpr int out_cols() const { return tiling.swap ? cols : cols / halves; }
  [[nodiscard]] MATMUX_FN constexpr int out_mma_tiles() const { return pairs_gate_with_up() ? 1 : mma_tiles; }

  // Store::rows: each warp takes its sums through shared memory of its own, half an MMA tile's share at a
  // time.
  [[nodiscard]] MATMUX_FN constexpr int region_rows() const {
    return tiling.swap ? round_up(cols / 2, 8) : 8;
  }
  [[nodiscard]] MATMUX_FN constexpr int region_pitch() const { return tiling.swap ? 16 + 4 : cols | 8; }
  [[nodiscard]] MATMUX_FN constexpr int region_bytes() const { return region_rows() * region_pitch() * 4; }

  // The staged stores.
  [[nodiscard]] MATMUX_FN constexpr int out_size() const { return staged_size(store); }
  [[nodiscard]] MATMUX_FN constexpr int out_col_bytes() const { return kMmaRows * out_size(); }
  [[nodiscard]] MATMUX_FN constexpr int table_bytes() const { return consumers * cols * 8; }

  /// How many columns of an MMA tile fit in a consumer's share of the memory that is left.
  [[nodiscard]] MATMUX_FN constexpr int spare_cols() const {
    return (data_budget() - pipeline_bytes() - stages * stage_scale_bytes() - table_bytes()) / consumers /
           out_col_bytes();
  }

  /// An epilogue subtile is the part of an MMA tile that one TMA store writes. Unswapped, its rows must be a
  /// swizzle wide.
  [[nodiscard]] MATMUX_FN constexpr int subtile_cols() const {
    int width = tiling.swap ? cols : kBlockBytes / out_size();
    while (width > 8 && (out_cols() % width != 0 || width > spare_cols()))
      width = tiling.swap ? width - 8 : width / 2;
    return width;
  }

  [[nodiscard]] MATMUX_FN constexpr int subtiles() const {
    return out_mma_tiles() * out_cols() / subtile_cols();
  }
  [[nodiscard]] MATMUX_FN constexpr int subtile_bytes() const { return subtile_cols() * out_col_bytes(); }
  [[nodiscard]] MATMUX_FN constexpr int buffered_subtiles() const {
    return min(subtiles(), spare_cols() / subtile_cols());
  }
  [[nodiscard]] MATMUX_FN constexpr int buffer_bytes() const {
    return consumers * buffered_subtiles() * subtile_bytes();
  }

  /// A staged store may take two rounds, but a residual must arrive whole.
  [[nodiscard]] MATMUX_FN constexpr int store_bytes_needed() const {
    if (store == Store::rows) return 4 * consumers * region_bytes();
    const int whole = consumers * out_mma_tiles() * out_cols() * out_col_bytes();
    if (store == Store::staged_residual) return whole + table_bytes();
    if (tiling.turns) return consumers * kMmaRows * kBlockBytes + table_bytes();
    return max(whole / 2, rows * max(8 * out_size(), 16) + table_bytes());
  }

  [[nodiscard]] MATMUX_FN constexpr int data_bytes() const {
    return pipeline_bytes() + (store == Store::rows ? store_bytes_needed() : buffer_bytes() + table_bytes()) +
           stages * stage_scale_bytes();
  }
};

/// Shared memory holds the pipeline, and afterwards, in its place, the block's partial sums. `box_n` counts
/// the lines of b that a tile loads.
struct SkinnyGeometry : Geometry {
  MATMUX_FN constexpr SkinnyGeometry(const Tiling& t, const Mainloop& l) : Geometry(t, l) {}

  [[nodiscard]] MATMUX_FN constexpr int loaded_rows(int box_n) const { return tiling.swap ? box_n : rows; }

  /// The padding spreads a warp's stores over all banks.
  [[nodiscard]] MATMUX_FN constexpr int partial_pitch() const { return tiling.swap ? rows + 4 : cols | 8; }

  /// wgmma reads whole MMA tiles whatever was loaded, so the last stage needs memory behind it.
  [[nodiscard]] MATMUX_FN constexpr int overhang_bytes(int box_n) const {
    return loop.decodes_b() ? 0 : max(rows - loaded_rows(box_n) - cols, 0) * kBlockBytes;
  }

  [[nodiscard]] MATMUX_FN constexpr int most_stages(int box_n) const {
    return min(
        (data_budget() - overhang_bytes(box_n)) / (stage_bytes(loaded_rows(box_n)) + stage_scale_bytes()),
        kMaxStages);
  }

  [[nodiscard]] MATMUX_FN constexpr int data_bytes(int box_n, int stages) const {
    return max(stages * (stage_bytes(loaded_rows(box_n)) + stage_scale_bytes()) + overhang_bytes(box_n),
               tiling.slices * tiling.m * partial_pitch() * 4);
  }
};

}  // namespace matmux::sm90
