#pragma once

#include "matmux/device/common/base.hpp"

namespace matmux {

struct TileIndex {
  u32 m;
  u32 n;
};

/// The raster order of the output tiles. It finishes a group of tile rows before it starts the next, so that
/// the group's part of a stays in L2 while b streams past. Odd groups run backwards along N, and so begin
/// with the part of b that the previous group left in the cache.
struct TileOrder {
  u32 tiles_m;
  u32 tiles_n;
  u32 raster_group;  ///< tile rows in a group

  [[nodiscard]] MATMUX_FN constexpr u32 size() const { return tiles_m * tiles_n; }

  MATMUX_FN constexpr TileIndex operator[](u32 position) const {
    const u32 group = position / (raster_group * tiles_n);
    const u32 within = position % (raster_group * tiles_n);
    const u32 height = min(raster_group, tiles_m - group * raster_group);
    const u32 n = within / height;
    return {group * raster_group + within % height, group % 2 == 0 ? n : tiles_n - 1 - n};
  }
};

}  // namespace matmux
