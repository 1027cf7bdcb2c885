// How a tile's sums come out of tensor memory, to the warps that store them.
#pragma once

#include "matmux/device/common/hooks.hpp"
#include "matmux/device/sm100/block.cuh"

namespace matmux::sm100 {

/// A thread has one lane of the tile. The warpgroups take the subtiles in turn.
template <Geometry G>
class Sums {
 public:
  static constexpr int kSubtileCols = G.subtile_cols();
  static constexpr int kTurns = G.turns();

  /// Under swiglu, the gates and then the ups.
  using Subtile = float[G.halves][kSubtileCols];

  MATMUX_DEVICE Sums(const Block<G>& block, u32 warp)
      : pipeline_(block.scales()), accumulators_(block), warp_(warp) {}

  static MATMUX_DEVICE int row() { return threadIdx.x % kLanes; }
  MATMUX_DEVICE u32 warp() const { return warp_; }
  MATMUX_DEVICE int first_row() const { return warp_ % 4 * kWarpLanes; }
  MATMUX_DEVICE u32 group() const { return warp_ / 4; }
  MATMUX_DEVICE int first_col(int turn) const { return (turn * kGroups + group()) * kSubtileCols; }
  MATMUX_DEVICE int turns() const { return kSubtiles % kGroups == 0 || group() == 0 ? kTurns : kTurns - 1; }

  /// Waits for the next tile, of `steps` along K, and calls `use(turn, subtile)` on each of this thread's
  /// subtiles.
  template <class Use>
  MATMUX_DEVICE void take(int steps, const Use& use) {
    if constexpr (G.promotes()) {
      Subtile totals[kTurns] = {};
#pragma unroll 1
      for (int step = 0; step < steps; ++step) promote(totals);
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        if (turn < turns()) use(turn, totals[turn]);
      }
    } else {
      accumulators_.wait_until_full();
#pragma unroll 1
      for (int turn = 0; turn < turns(); ++turn) {
        Subtile subtile;
        load(turn, subtile);
        use(turn, subtile);
      }
    }
  }

 private:
  static constexpr int kGroups = G.groups();
  static constexpr int kSubtiles = G.subtiles();
  static constexpr int kOutCols = G.out_cols();
  static constexpr int kRunCols = G.run_cols();
  static constexpr int kGranule = G.tile.scale_granule();

  /// Loading the last subtile releases the accumulator at once, so the next tile can start before these
  /// values are stored.
  MATMUX_DEVICE void load(int turn, Subtile& subtile) {
    const u32 col = first_col(turn);
    const u32 first =
        accumulators_.address() + (first_row() << 16) + col + (G.halves > 1 ? col / kRunCols * kRunCols : 0);
#pragma unroll
    for (int i = 0; i < G.halves * kSubtileCols; i += 16)
      tcgen05_ld_16(&subtile[i / kSubtileCols][i % kSubtileCols],
                    first + i / kSubtileCols * kRunCols + i % kSubtileCols);
    tcgen05_wait_ld();
    if (turn == turns() - 1) {
      accumulators_.release();
      accumulators_.advance();
    }
  }

  /// Adds the K blocks of one stage, each times its scales.
  MATMUX_DEVICE void promote(Subtile (&totals)[kTurns]) {
    pipeline_.wait_until_full();
#pragma unroll 1
    for (int block = 0; block < G.tile.k_blocks; ++block) {
      const float* of_a = pipeline_.scales(block);
      const float* of_b = of_a + G.tile.tiling.m;
      const float of_row = G.tile.tiling.swap ? of_b[row() / kGranule] : of_a[row()];
      accumulators_.wait_until_full();
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        if (turn >= turns()) break;
        Subtile subtile;
        load(turn, subtile);
#pragma unroll
        for (int i = 0; i < G.halves * kSubtileCols; ++i) {
          const int half = i / kSubtileCols, col = i % kSubtileCols;
          const float of_col = G.tile.tiling.swap
                                   ? reinterpret_cast<const Vec<4>*>(of_a + first_col(turn))[col / 4][col % 4]
                                   : of_b[u32(half * kOutCols + first_col(turn)) / kGranule];
          totals[turn][half][col] += subtile[half][col] * (of_row * of_col);
        }
      }
    }
    __syncwarp();
    if (lane() == 0) pipeline_.empty().arrive();
    __syncwarp();
    pipeline_.advance();
  }

  typename Block<G>::Scales pipeline_;
  Accumulators<G> accumulators_;
  u32 warp_;
};

}  // namespace matmux::sm100
