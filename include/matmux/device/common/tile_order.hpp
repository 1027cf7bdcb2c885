#pragma once

#include "matmux/device/common/base.hpp"

namespace matmux {

struct TileIndex {
  u32 m;
  u32 n;
};

/// Walks the tiles in bands of M, so that a band of a stays in L2 while b streams past it. Odd bands
/// run backwards, and so begin with the part of b that the last band left in the cache.
struct TileOrder {
  u32 tiles_m;
  u32 tiles_n;
  u32 band_height;

  [[nodiscard]] MATMUX_FN constexpr u32 size() const { return tiles_m * tiles_n; }

  MATMUX_FN constexpr TileIndex operator[](u32 position) const {
    const u32 band = position / (band_height * tiles_n);
    const u32 within = position % (band_height * tiles_n);
    const u32 height = lesser(band_height, tiles_m - band * band_height);
    const u32 n = within / height;
    return {band * band_height + within % height, band % 2 == 0 ? n : tiles_n - 1 - n};
  }
};

}  // namespace matmux
