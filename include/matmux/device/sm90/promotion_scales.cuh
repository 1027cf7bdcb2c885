// How a consumer reads group and block scales from a stage, for the promotion of its partial sums.
#pragma once

#include "matmux/device/sm90/wgmma.cuh"
#include "matmux/device/sm90_sm100/pipeline.cuh"

namespace matmux::sm90 {

/// Where a thread's scales lie in the current stage: those of its first row, and of its first column.
template <Geometry G>
struct ScaleAddresses {
  u32 row, col;

  MATMUX_DEVICE ScaleAddresses(const Pipeline<G.stage()>& pipeline, u32 first_row) {
    const u32 of_a = shared_address(pipeline.scales(0));
    const u32 of_b = of_a + 4 * G.tiling.m;
    const u32 own_row = first_row + fragment_row();
    row = G.tiling.swap ? of_b + 4 * (own_row / kGranule) : of_a + 4 * own_row;
    col = G.tiling.swap ? of_a + 4 * fragment_col() : of_b;
  }

  MATMUX_DEVICE void move(int blocks) {
    row += blocks * kBlockStride;
    col += blocks * kBlockStride;
  }

  static constexpr int kGranule = G.scale_granule();
  static constexpr int kBlockStride = 4 * G.scale_floats();
};

/// The scales of a thread's accumulators in one MMA tile and K block.
template <Geometry G>
class PromotionScales {
 public:
  /// Slabs come in order, and the later ones keep the first one's columns.
  MATMUX_DEVICE void read(ScaleAddresses<G> addresses, int block, int mma_tile) {
    if constexpr (kBlockScaled) {
      addresses.move(block);
#pragma unroll
      for (int i = 0; i < 2; ++i)
        rows_[i] = at(addresses.row, (mma_tile * kMmaTilesApart + 8 * i) / (kSwap ? kGranule : 1));
#pragma unroll
      for (int i = 0; i < (mma_tile == 0 ? kCols : 0); ++i)
        cols_[i] = kSwap ? at<Vec<2>>(addresses.col, i / 2 * 4)[i % 2] : at(addresses.col, i);
    }
  }

  MATMUX_DEVICE float operator[](int i) const {
    if constexpr (!kBlockScaled) return 1;
    return rows_[i / 2 % 2] * cols_[kSwap ? i / 4 * 2 + i % 2 : i / 4 * 8 / kGranule];
  }

 private:
  static constexpr bool kBlockScaled = G.loop.block_scaled();
  static constexpr int kMmaTilesApart = G.mma_tile_stride();
  static constexpr bool kSwap = G.tiling.swap;
  static constexpr int kGranule = G.scale_granule();
  static constexpr int kCols = kSwap ? G.cols / 4 : G.cols / kGranule;

  template <class Value = float>
  static MATMUX_DEVICE Value at(u32 first, int index) {
    return static_cast<const Value*>(__cvta_shared_to_generic(first))[index];
  }

  float rows_[2];
  float cols_[kCols];
};

}  // namespace matmux::sm90
