// Store::rows, which also serves a sink and the planes of split-K.
#pragma once

#include "matmux/device/sm100/sums.cuh"
#include "matmux/device/sm90_sm100/tile_scheduler.cuh"

namespace matmux::sm100 {

/// Each warpgroup lays a subtile out as rows of c in a region of shared memory, and writes those.
template <Geometry G, class AnyEpilogue, class Hooks>
class RowStore {
  using Subtile = typename Sums<G>::Subtile;

 public:
  MATMUX_DEVICE RowStore(const Params& params, const Block<G>& block, Sums<G>& sums,
                         const AnyEpilogue& epilogue, const Hooks& hooks)
      : p_(params),
        sums_(sums),
        epilogue_(epilogue),
        writer_(epilogue, hooks, sums.row()),
        shared_(reinterpret_cast<float*>(block.buffers() + sums.group() * kRegionBytes)) {}

  MATMUX_DEVICE void write(const Tile& tile) {
    const int steps = tile.steps();
    const simt::SharedSums<float, kPitch> laid_out{shared_};
    if (kTakesOneTurn && writer_.takes_one_batch()) {
      writer_.write_after(region(tile, 0), laid_out,
                          [&] { sums_.take(steps, [&](int, const Subtile& subtile) { lay_out(subtile); }); });
      return;
    }
    const simt::Region whole = tile.region(G.tile.tiling.m, kSwap ? width() : kOutCols);
    simt::prefetch_inputs(epilogue_, whole, threadIdx.x, kStoreThreads);
    __syncwarp();
    sums_.take(steps, [&](int turn, const Subtile& subtile) {
      lay_out(subtile);
      writer_.write(region(tile, turn), laid_out);
    });
  }

  MATMUX_DEVICE void finish() const {}

 private:
  static constexpr bool kSwap = G.tile.tiling.swap;
  static constexpr bool kTakesOneTurn = kSwap && Sums<G>::kTurns == 1;
  static constexpr int kSubtileCols = G.subtile_cols();
  static constexpr int kOutCols = G.out_cols();
  static constexpr int kPitch = G.region_pitch();
  static constexpr int kRegionBytes = G.region_bytes();
  static constexpr int kStoreThreads = 32 * G.store_warps();

  /// How many columns of c a swapped tile covers.
  MATMUX_DEVICE int width() const { return p_.box_n / G.tile.halves; }

  MATMUX_DEVICE simt::Region region(const Tile& tile, int turn) const {
    const int col = sums_.first_col(turn);
    return kSwap ? tile.from(col, 0).region(kSubtileCols, width(), width())
                 : tile.from(0, col).region(kLanes, kSubtileCols, kSubtileCols);
  }

  MATMUX_DEVICE void lay_out(const Subtile& subtile) const {
    bar_sync(1 + sums_.group(), kWarpgroup);  // the last subtile has been read
#pragma unroll
    for (int i = 0; i < G.halves * kSubtileCols; i += kSwap ? 1 : 4) {
      const float* from = &subtile[i / kSubtileCols][i % kSubtileCols];
      if constexpr (kSwap) {
        shared_[i * kPitch + sums_.row()] = *from;
      } else {
        *reinterpret_cast<Vec<4>*>(shared_ + sums_.row() * kPitch +
                                   i) = {{from[0], from[1], from[2], from[3]}};
      }
    }
    bar_sync(1 + sums_.group(), kWarpgroup);
  }

  const Params& p_;
  Sums<G>& sums_;
  const AnyEpilogue& epilogue_;
  simt::RowWriter<kSwap ? kSubtileCols : kLanes, kSwap ? kLanes / G.tile.halves : kSubtileCols, kWarpgroup, 1,
                  AnyEpilogue, Hooks>
      writer_;
  float* shared_;
};

}  // namespace matmux::sm100
