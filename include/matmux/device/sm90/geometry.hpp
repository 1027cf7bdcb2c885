// Threads, registers and shared memory of the Hopper kernels. Kernels and planner both read them here.
#pragma once

#include "matmux/device/common/recipe.hpp"
#include "matmux/device/common/tiling.hpp"

namespace matmux::sm90 {

constexpr int kWarpgroup = 128;
constexpr int kSlabRows = 64;     ///< the height of one wgmma
constexpr int kBlockBytes = 128;  ///< of K: one swizzled row, and the interval between FP32 promotions
constexpr int kSwizzleRows = 8;   ///< the swizzle repeats after this many rows, so boxes start at multiples
constexpr int kChunkLines = 64;   ///< a transposed operand is loaded in boxes of this many lines
constexpr int kMaxStages = 30;
constexpr int kMaxConsumers = 4;
constexpr int kScaleWarps = 3;
constexpr int kBarrierBytes = (2 * kMaxStages + kMaxConsumers + 2) * 8;
constexpr int kSharedPerSm = 228 * 1024;
constexpr int kSharedReservedPerBlock = 1024;

/// A Tiling in wgmma's terms: "rows" is the side that comes in slabs of 64, "cols" the flexible side.
struct Geometry {
  Tiling tiling;
  Mainloop loop;
  int rows;
  int cols;
  int k_blocks;   ///< in a stage of the ring
  int slabs;      ///< of each consumer
  int consumers;  ///< warpgroups that multiply
  int halves;     ///< of b that a tile takes lines from
  bool promotes;  ///< each K block is summed apart, and then added in FP32

  MATMUX_FN constexpr Geometry(const Tiling& t, const Mainloop& l)
      : tiling(t),
        loop(l),
        rows(t.swap ? t.n : t.m),
        cols(t.swap ? t.m : t.n),
        k_blocks(t.k / kBlockBytes),
        slabs(t.turns                              ? rows / kSlabRows
              : rows == 4 * kSlabRows && cols > 64 ? 2
                                                   : 1),
        consumers(t.turns ? 2 : rows / kSlabRows / slabs),
        halves(l.gated ? 2 : 1),
        promotes(l.block_scaled || (is_fp8(l.a.type) && !l.fast_accum)) {}

  [[nodiscard]] MATMUX_FN constexpr int multicast_size() const { return tiling.cluster_m * tiling.cluster_n; }
  [[nodiscard]] MATMUX_FN constexpr int cluster_size() const { return multicast_size() * tiling.split_k; }
  [[nodiscard]] MATMUX_FN constexpr int block_depth() const { return kBlockBytes / size_of(loop.a.type); }

  /// The most lines of b, wherever the tile lies, that are sure to have one block scale.
  [[nodiscard]] MATMUX_FN constexpr int scale_granule() const {
    const bool is_sized_at_launch = tiling.swap && tiling.stages == 0;
    int lines = is_sized_at_launch ? kSwizzleRows : kScaleBlock;
    while (tiling.n / halves % lines != 0) lines /= 2;
    return lines;
  }

  /// A K block's scales: one for each row of a, then one for each granule of b.
  [[nodiscard]] MATMUX_FN constexpr int scale_floats() const {
    return loop.block_scaled ? round_up(tiling.m + tiling.n / scale_granule(), 4) : 0;
  }

  /// The sums, and beside them what either the main loop or the epilogue needs.
  [[nodiscard]] MATMUX_FN constexpr int registers_needed() const {
    const int scales = !loop.block_scaled ? 0 : 2 + (tiling.swap ? cols / 4 : cols / scale_granule());
    const int epilogue = promotes || tiling.stages == 0 ? 64 : 40;
    return slabs * cols / 2 + greater(24 + (promotes ? k_blocks * (cols / 2 + scales) : 0), epilogue);
  }

  /// One warp loads the operands, and others any block scales.
  [[nodiscard]] MATMUX_FN constexpr int producer_warps() const {
    return loop.block_scaled ? 1 + kScaleWarps : 1;
  }

  /// Each quarter of an SM has 512 registers a lane, for its share of the warps.
  [[nodiscard]] MATMUX_FN constexpr int registers_if_equal() const {
    return lesser(512 / ceil_div((4 * consumers + producer_warps()) * tiling.blocks_per_sm, 4) / 8 * 8, 248);
  }

  /// Whether the producers are a whole warpgroup, which hands most of its registers to the consumers.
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
    return consumer_threads() + (rebalances() ? kWarpgroup : 32 * producer_warps());
  }

  [[nodiscard]] MATMUX_FN constexpr int stage_bytes(int loaded_rows) const {
    return (loaded_rows + cols) * tiling.k;
  }
  [[nodiscard]] MATMUX_FN constexpr int stage_scale_bytes() const { return k_blocks * scale_floats() * 4; }

  /// What a block may fill with data. Its barriers come after that, and the stages' scales just before them.
  [[nodiscard]] MATMUX_FN constexpr int data_budget() const {
    return kSharedPerSm / tiling.blocks_per_sm - kSharedReservedPerBlock - kBarrierBytes;
  }
};

/// Shared memory holds the ring, then the consumers' output buffers, then their tables of the epilogue's
/// columns.
struct PersistentGeometry : Geometry {
  Store store;
  int stages;  ///< the tiling's, or as many as leave the store its room

  MATMUX_FN constexpr PersistentGeometry(const Tiling& t, const Mainloop& l, Store way)
      : Geometry(t, l),
        store(way),
        stages(lesser(t.stages,
                      (data_budget() - store_bytes_needed()) / (stage_bytes(rows) + stage_scale_bytes()))) {}

  [[nodiscard]] MATMUX_FN constexpr int ring_bytes() const { return stages * stage_bytes(rows); }
  [[nodiscard]] MATMUX_FN constexpr int out_cols() const { return cols / halves; }

  // Store::rows: each warp takes its sums through a patch of its own, half of a slab's share at a time.
  [[nodiscard]] MATMUX_FN constexpr int patch_rows() const { return tiling.swap ? round_up(cols / 2, 8) : 8; }
  [[nodiscard]] MATMUX_FN constexpr int patch_pitch() const { return tiling.swap ? 16 + 4 : cols | 8; }
  [[nodiscard]] MATMUX_FN constexpr int patch_bytes() const { return patch_rows() * patch_pitch() * 4; }

  // The staged stores.
  [[nodiscard]] MATMUX_FN constexpr int out_size() const {
    return store == Store::staged_bytes ? 1 : store == Store::staged_words ? 4 : 2;
  }
  [[nodiscard]] MATMUX_FN constexpr int out_col_bytes() const { return kSlabRows * out_size(); }
  [[nodiscard]] MATMUX_FN constexpr int table_bytes() const { return consumers * cols * 8; }

  /// How many columns of a slab fit in a consumer's share of the memory that is left.
  [[nodiscard]] MATMUX_FN constexpr int spare_cols() const {
    return (data_budget() - ring_bytes() - stages * stage_scale_bytes() - table_bytes()) / consumers /
           out_col_bytes();
  }

  /// A piece is the part of a slab that one TMA store writes. Unswapped, its rows must be a swizzle wide.
  [[nodiscard]] MATMUX_FN constexpr int piece_cols() const {
    int width = tiling.swap ? cols : kBlockBytes / out_size();
    while (width > 8 && (out_cols() % width != 0 || width > spare_cols()))
      width = tiling.swap ? width - 8 : width / 2;
    return width;
  }

  [[nodiscard]] MATMUX_FN constexpr int pieces() const { return slabs * out_cols() / piece_cols(); }
  [[nodiscard]] MATMUX_FN constexpr int piece_bytes() const { return piece_cols() * out_col_bytes(); }
  [[nodiscard]] MATMUX_FN constexpr int buffered_pieces() const {
    return lesser(pieces(), spare_cols() / piece_cols());
  }
  [[nodiscard]] MATMUX_FN constexpr int buffer_bytes() const {
    return consumers * buffered_pieces() * piece_bytes();
  }

  /// A staged store may take two rounds, but a residual must arrive whole.
  [[nodiscard]] MATMUX_FN constexpr int store_bytes_needed() const {
    if (store == Store::rows) return 4 * consumers * patch_bytes();
    const int whole = consumers * slabs * out_cols() * out_col_bytes();
    if (store == Store::staged_residual) return whole + table_bytes();
    if (tiling.turns) return consumers * kSlabRows * kBlockBytes + table_bytes();
    return greater(whole / 2, rows * greater(8 * out_size(), 16) + table_bytes());
  }

  [[nodiscard]] MATMUX_FN constexpr int data_bytes() const {
    return ring_bytes() + (store == Store::rows ? store_bytes_needed() : buffer_bytes() + table_bytes()) +
           stages * stage_scale_bytes();
  }
};

/// Shared memory holds the ring, and afterwards, in its place, the block's partial sums. `box_n` counts the
/// lines of b that a tile loads.
struct SkinnyGeometry : Geometry {
  MATMUX_FN constexpr SkinnyGeometry(const Tiling& t, const Mainloop& l) : Geometry(t, l) {}

  [[nodiscard]] MATMUX_FN constexpr int loaded_rows(int box_n) const { return tiling.swap ? box_n : rows; }

  /// The padding spreads a warp's stores over all banks.
  [[nodiscard]] MATMUX_FN constexpr int partial_pitch() const { return tiling.swap ? rows + 4 : cols | 8; }

  /// wgmma reads whole slabs whatever was loaded, so the last stage needs memory behind it.
  [[nodiscard]] MATMUX_FN constexpr int overhang_bytes(int box_n) const {
    return greater(rows - loaded_rows(box_n) - cols, 0) * kBlockBytes;
  }

  [[nodiscard]] MATMUX_FN constexpr int most_stages(int box_n) const {
    return lesser(
        (data_budget() - overhang_bytes(box_n)) / (stage_bytes(loaded_rows(box_n)) + stage_scale_bytes()),
        kMaxStages);
  }

  [[nodiscard]] MATMUX_FN constexpr int data_bytes(int box_n, int stages) const {
    return greater(stages * (stage_bytes(loaded_rows(box_n)) + stage_scale_bytes()) + overhang_bytes(box_n),
                   tiling.m * partial_pitch() * 4);
  }
};

}  // namespace matmux::sm90
