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
  Group group{};

  [[nodiscard]] MATMUX_DEVICE int steps() const { return k_end - k_begin; }

  /// The same tile, seen from a corner further in.
  [[nodiscard]] MATMUX_DEVICE Tile from(int down, int across) const {
    return {m + down, n + across, m_end, n_end, k_begin, k_end, plane, group};
  }

  /// The results within bounds, of `height` by `width` from the corner. Planes lie one below another.
  [[nodiscard]] MATMUX_DEVICE simt::Region region(int height, int width, int up_offset = 0) const {
    return {m + i64{plane} * m_end, n, min(height, m_end - m), min(width, n_end - n), up_offset, group};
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
      : p_(params), position_(kSumsPairs ? Place::split() : blockIdx.x / Place::kSize + skipped * stride()) {
    if constexpr (lists_tiles(kGrouping) || goes_by_pairs(kGrouping)) {
      if (!p_.groups.is_ready) griddepcontrol_wait();
    }
    if constexpr (kGrouping != Grouping::none)
      grouped_size_ = kSumsPairs ? p_.groups.routing.top_k() : p_.groups.tiles(kGrouping, p_.work.order);
  }

  [[nodiscard]] MATMUX_DEVICE bool has_tile() const { return kWalks ? position_ < size() : !is_done_; }
  [[nodiscard]] MATMUX_DEVICE bool is_first() const { return position_ < stride(); }
  [[nodiscard]] MATMUX_DEVICE bool is_last() const { return !kWalks || position_ + stride() >= size(); }
  MATMUX_DEVICE void advance(u32 tiles = 1) {
    position_ += tiles * stride();
    is_done_ = true;
  }

  /// A launch has blocks for the most tiles that its groups could have. Those that are left over get a tile
  /// with no rows and no K steps, as does a pair whose expert is not here.
  [[nodiscard]] MATMUX_DEVICE Tile tile() const {
    const SchedulerParams& work = p_.work;
    const GroupTile place = locate();
    const u32 plane = kPolicy.splits_k ? blockIdx.y : 0;
    constexpr bool splits_k = kPolicy.splits_k && !kSumsPairs;
    const int k_begin = splits_k ? int(plane * G.tiling.split_k + Place::split()) * work.split_steps : 0;
    const int k_end = splits_k ? min(k_begin + work.split_steps, work.k_steps) : work.k_steps;
    return {.m = place.m + int(Place::m()) * G.tiling.m,
            .n = int(place.n * Place::kN + Place::n()) *
                 ((kPolicy.flexible_n ? p_.box_n : G.tiling.n) / G.halves),
            .m_end = place.m_end,
            .n_end = work.n,
            .k_begin = k_begin,
            .k_end = kGrouping != Grouping::none && place.m_end == 0 ? k_begin : k_end,
            .plane = plane,
            .group = place.group};
  }

  /// Calls `visit(tile, is_last)` on each tile that is left.
  template <class Visit>
  MATMUX_DEVICE void for_each_tile(const Visit& visit) {
#pragma unroll 1
    for (; has_tile(); advance()) visit(tile(), is_last());
  }

 private:
  using Place = Cluster<G>;
  static constexpr Grouping kGrouping = G.loop.grouping;
  /// Then a cluster has one tile of c, and its blocks walk that token's pairs, in the place of splits of K.
  static constexpr bool kSumsPairs = kGrouping == Grouping::summed_pairs;
  static constexpr bool kWalks = kPolicy.persistent || kSumsPairs;
  static constexpr int kClusterRows = G.tiling.m * Place::kM;

  static MATMUX_DEVICE u32 stride() { return kSumsPairs ? G.tiling.split_k : gridDim.x / Place::kSize; }
  MATMUX_DEVICE u32 size() const {
    return kGrouping == Grouping::none ? p_.work.order.size() : grouped_size_;
  }

  /// The cluster's tile.
  MATMUX_DEVICE GroupTile locate() const {
    const SchedulerParams& work = p_.work;
    if constexpr (goes_by_pairs(kGrouping)) {
      const u32 cluster = blockIdx.x / Place::kSize, top_k = p_.groups.routing.top_k();
      const int of_c = int(cluster / work.order.tiles_n);
      const int token = kSumsPairs ? of_c : int(of_c / top_k),
                slot = int(kSumsPairs ? position_ : of_c % top_k);
      const int expert = p_.groups.routing.expert(token, slot);
      return {{kSumsPairs ? token * int(top_k) + slot : token, max(expert, 0), of_c},
              0,
              expert >= 0 ? 1 : 0,
              cluster % work.order.tiles_n};
    } else if constexpr (kGrouping != Grouping::none) {
      if (position_ >= size()) return {};
      return p_.groups.tile(kGrouping, position_, work.order, kClusterRows, work.m);
    } else {
      // Blocks that all run at once gain nothing from a raster order, and would start later for its
      // divisions.
      const TileIndex index = kPolicy.persistent
                                  ? work.order[position_]
                                  : TileIndex{position_ % work.order.tiles_m, position_ / work.order.tiles_m};
      return {{}, int(index.m) * kClusterRows, work.m, index.n};
    }
  }

  const Params& p_;
  u32 position_;
  u32 grouped_size_;
  bool is_done_ = false;
};

}  // namespace matmux::sm90_sm100
