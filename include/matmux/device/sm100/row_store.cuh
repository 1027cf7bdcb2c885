// Store::rows, which also serves a sink and the planes of split-K.
#pragma once

#include "matmux/device/simt/rows.cuh"
#include "matmux/device/sm100/sums.cuh"

namespace matmux::sm100 {

/// Each warpgroup lays a piece out as rows of c in a patch of shared memory, and writes those.
template <Geometry G, class AnyEpilogue, class Hooks>
class RowStore {
  using Piece = typename Sums<G>::Piece;

 public:
  MATMUX_DEVICE RowStore(const Params& params, const Block<G>& block, Sums<G>& sums,
                         const AnyEpilogue& epilogue, const Hooks& hooks)
      : p_(params),
        sums_(sums),
        epilogue_(epilogue),
        writer_(epilogue, hooks, sums.row()),
        shared_(reinterpret_cast<float*>(block.buffers() + sums.group() * kPatchBytes)) {}

  MATMUX_DEVICE void write(const sm90::Work& work) {
    const int steps = work.end - work.begin;
    const simt::SharedSums<float, kPitch> laid_out{shared_};
    if (kTakesOneTurn && writer_.takes_one_batch()) {
      writer_.write_after(patch(work, 0), laid_out,
                          [&] { sums_.take(steps, [&](int, const Piece& piece) { lay_out(piece); }); });
      return;
    }
    const simt::Patch tile(p_.epilogue, work.m, work.n, G.tile.tiling.m, kSwap ? width() : kOutCols);
    simt::prefetch_inputs(epilogue_, tile, threadIdx.x, kStoreThreads);
    __syncwarp();
    sums_.take(steps, [&](int turn, const Piece& piece) {
      lay_out(piece);
      writer_.write(patch(work, turn), laid_out);
    });
  }

  MATMUX_DEVICE void finish() const {}

 private:
  static constexpr bool kSwap = G.tile.tiling.swap;
  static constexpr bool kTakesOneTurn = kSwap && Sums<G>::kTurns == 1;
  static constexpr int kPieceCols = G.piece_cols();
  static constexpr int kOutCols = G.out_cols();
  static constexpr int kPitch = G.patch_pitch();
  static constexpr int kPatchBytes = G.patch_bytes();
  static constexpr int kStoreThreads = 32 * G.store_warps();

  /// Of a swapped tile, in c.
  MATMUX_DEVICE int width() const { return p_.box_n / G.tile.halves; }

  MATMUX_DEVICE simt::Patch patch(const sm90::Work& work, int turn) const {
    const int col = sums_.first_col(turn);
    simt::Patch part = kSwap ? simt::Patch(p_.epilogue, work.m + col, work.n, kPieceCols, width(), width())
                             : simt::Patch(p_.epilogue, work.m, work.n + col, kLanes, kPieceCols, kPieceCols);
    part.m += i64{blockIdx.y} * p_.epilogue.m;  // planes lie one below another, and have no inputs
    return part;
  }

  MATMUX_DEVICE void lay_out(const Piece& piece) const {
    sm90::named_barrier(1 + sums_.group(), kWarpgroup);  // the last piece has been read
#pragma unroll
    for (int i = 0; i < G.halves * kPieceCols; i += kSwap ? 1 : 4) {
      const float* from = &piece[i / kPieceCols][i % kPieceCols];
      if constexpr (kSwap) {
        shared_[i * kPitch + sums_.row()] = *from;
      } else {
        *reinterpret_cast<Vec<4>*>(shared_ + sums_.row() * kPitch +
                                   i) = {{from[0], from[1], from[2], from[3]}};
      }
    }
    sm90::named_barrier(1 + sums_.group(), kWarpgroup);
  }

  const Params& p_;
  Sums<G>& sums_;
  const AnyEpilogue& epilogue_;
  simt::RowWriter<kSwap ? kPieceCols : kLanes, kSwap ? kLanes / G.tile.halves : kPieceCols, kWarpgroup, 1,
                  AnyEpilogue, Hooks>
      writer_;
  float* shared_;
};

}  // namespace matmux::sm100
