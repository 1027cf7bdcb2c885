// How the tiled kernel lays out LDS, for the kernel and the planner alike.
#pragma once

#include "matmux/device/cdna/lanes.hpp"
#include "matmux/device/common/tiling.hpp"
#include "matmux/device/simt/params.hpp"

namespace matmux::cdna {

constexpr int kWaves = simt::kThreads / kLanes;
constexpr int kFragmentSide = 16;
constexpr int kChunkBytes = 16;   ///< of one access
constexpr int kSliceBytes = 128;  ///< of K, in one WarpGemm
constexpr int kSliceChunks = kSliceBytes / kChunkBytes;

/// Where a chunk of a line lies, in a panel of `lines`. Slices lie one after another. LDS serves a 16-byte
/// access in fixed groups of lanes, and the exclusive or spreads each group over all the banks.
MATMUX_FN constexpr int chunk_offset(int lines, int line, int chunk) {
  return (chunk / kSliceChunks * lines + line) * kSliceBytes + (chunk ^ line) % kSliceChunks * kChunkBytes;
}

/// The type that an operand has in LDS. Each chip multiplies one kind of FP8 only. On gfx942 an OCP e4m3
/// becomes the FNUZ of half its value. No other FP8 fits the other kind, so then both operands become FP16.
MATMUX_FN constexpr DType staged_type(DType type, DType partner, int architecture) {
  const auto fits = [=](DType t) { return architecture == 942 ? t != DType::e5m2 : !is_fnuz(t); };
  if (!fits(type) || !fits(partner)) return DType::f16;
  return architecture == 942 && type == DType::e4m3 ? DType::e4m3fnuz : type;
}

/// LDS holds the stages of both operands. After the main loop it is reused for the sums, one epilogue subtile
/// at a time.
struct Geometry {
  Tiling tiling;

  [[nodiscard]] MATMUX_FN constexpr int waves_down() const { return tiling.m >= 64 ? 2 : 1; }
  [[nodiscard]] MATMUX_FN constexpr int waves_across() const { return kWaves / waves_down(); }
  [[nodiscard]] MATMUX_FN constexpr int stage_bytes() const { return (tiling.m + tiling.n) * tiling.k; }
  [[nodiscard]] MATMUX_FN constexpr int shared_bytes() const { return tiling.stages * stage_bytes(); }

  /// Four words of padding keep the stores of sums free of bank conflicts.
  [[nodiscard]] MATMUX_FN constexpr int sum_pitch() const { return tiling.n + 4; }
  [[nodiscard]] MATMUX_FN constexpr int subtile_rows() const {
    int rows = tiling.m;
    while (rows * sum_pitch() * 4 > shared_bytes()) rows /= 2;
    return rows;
  }
};

}  // namespace matmux::cdna
