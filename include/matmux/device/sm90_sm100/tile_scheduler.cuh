// The tile scheduler, which is the only code that maps a block to its work. Every warp role of a kernel makes
// a scheduler of its own, and all of them see the same tiles in the same order, so they need not communicate.
#pragma once

#include "matmux/device/simt/rows.cuh"
#include "matmux/device/sm90_sm100/cluster.cuh"
#include "matmux/device/sm90_sm100/params.hpp"

namespace matmux::sm90_sm100 {

/// A block's piece of the product. A cluster at an edge may have tiles that lie wholly beyond their bounds.
/// Their blocks store nothing, but still load for their peers.
struct Tile {
  int m, n;            ///< its first row and column in c
  int m_end, n_end;    ///< Rows and columns from these on do not exist.
  int k_begin, k_end;  ///< in K steps
  u32 plane;           ///< Under split-K through a workspace, the plane of partial sums that it fills.

  [[nodiscard]] MATMUX_DEVICE int steps() const { return k_end - k_begin; }

  /// The same tile, seen from a corner further in.
  [[nodiscard]] MATMUX_DEVICE Tile from(int down, int across) const {
    return {m + down, n + across, m_end, n_end, k_begin, k_end, plane};
  }

  /// The results within bounds, of `height` by `width` from the corner. Planes lie one below another.
  [[nodiscard]] MATMUX_DEVICE simt::Region region(int height, int width, int up_offset = 0) const {
    return {m + i64{plane} * m_end, n, min(height, m_end - m), min(width, n_end - n), up_offset};
  }
};

struct SchedulerPolicy {
  bool persistent;  ///< A block walks many tiles. Otherwise the grid has a block for each.
  bool splits_k;    ///< Over the blocks of a cluster, and over the grid's y, each index filling a plane.
  bool flexible_n;  ///< Tiles are Params::box_n wide, which the host chooses to even out the SMs' shares.
};

template <StageGeometry G, SchedulerPolicy kPolicy>
class TileScheduler {
 public:
  /// Starts at this block's first tile, or `skipped` tiles after it.
  MATMUX_DEVICE explicit TileScheduler(const Params& params, u32 skipped = 0)
      : p_(params), position_(blockIdx.x / Place::kSize + skipped * clusters()) {}

  [[nodiscard]] MATMUX_DEVICE bool has_tile() const { return position_ < p_.work.order.size(); }
  [[nodiscard]] MATMUX_DEVICE bool is_first() const { return position_ < clusters(); }
  [[nodiscard]] MATMUX_DEVICE bool is_last() const { return position_ + clusters() >= p_.work.order.size(); }
  MATMUX_DEVICE void advance(u32 tiles = 1) { position_ += tiles * clusters(); }

  [[nodiscard]] MATMUX_DEVICE Tile tile() const {
    const SchedulerParams& work = p_.work;
    // Blocks that all run at once gain nothing from a raster order, and would start later for its divisions.
    const TileIndex index = kPolicy.persistent
                                ? work.order[position_]
                                : TileIndex{position_ % work.order.tiles_m, position_ / work.order.tiles_m};
    const u32 plane = kPolicy.splits_k ? blockIdx.y : 0;
    const int k_begin = int(plane * G.tiling.split_k + Place::split()) * work.split_steps;
    return {.m = int(index.m * Place::kM + Place::m()) * G.tiling.m,
            .n = int(index.n * Place::kN + Place::n()) *
                 ((kPolicy.flexible_n ? p_.box_n : G.tiling.n) / G.halves),
            .m_end = work.m,
            .n_end = work.n,
            .k_begin = k_begin,
            .k_end = kPolicy.splits_k ? min(k_begin + work.split_steps, work.k_steps) : work.k_steps,
            .plane = plane};
  }

  /// Calls `visit(tile, is_last)` on each tile that is left.
  template <class Visit>
  MATMUX_DEVICE void for_each_tile(const Visit& visit) {
#pragma unroll 1
    for (; has_tile(); advance()) visit(tile(), is_last());
  }

 private:
  using Place = Cluster<G>;

  static MATMUX_DEVICE u32 clusters() { return gridDim.x / Place::kSize; }

  const Params& p_;
  u32 position_;
};

}  // namespace matmux::sm90_sm100
