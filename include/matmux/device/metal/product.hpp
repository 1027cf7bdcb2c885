// The single pass, which is also the first half of split-K. The grid is (tiles along N, along M, splits).
#pragma once

#include "matmux/device/metal/epilogue.hpp"
#include "matmux/device/metal/tile.hpp"

namespace matmux::m5 {

template <class Tile>
struct Product {
  using Params = ProductParams;

  template <class Hooks>
  static void run(constant Params& p, threadgroup float* memory, uint3 group, int lane) {
    constant EpilogueParams& out = p.epilogue;
    const i64 row = i64(group.y) * Tile::rows;
    const i64 col = i64(group.x) * Tile::cols;
    const i64 k = i64(group.z) * p.split_depth;
    Region region{row,
                  col,
                  int(min<i64>(Tile::rows, out.m - row)),
                  int(min<i64>(Tile::cols, out.n - col)),
                  k,
                  min<i64>(p.k, k + p.split_depth)};

    float sums[share] = {};
    float up_sums[share] = {};
    add_products(sums, p, region, memory, lane);
    if (out.is_gated) {
      region.col += out.n;
      barrier();
      add_products(up_sums, p, region, memory, lane);
    }

    const i64 plane = i64(group.z) * out.m;
    for (int i = 0; i < share; ++i) {
      const Place place = place_of(i, lane);
      if (place.row < region.rows && place.col < region.cols)
        finish<Hooks>(out, plane + row + place.row, col + place.col, sums[i], up_sums[i]);
    }
  }

 private:
  /// How many of a tile's elements each thread takes. Neighbouring threads take neighbours along N.
  static MATMUX_CONSTANT int share = Tile::rows * Tile::cols / kThreads;

  struct Place {
    int row, col;
  };

  static Place place_of(int i, int lane) {
    return {(i * kThreads + lane) / Tile::cols, (i * kThreads + lane) % Tile::cols};
  }

  /// K is summed in one piece, or with block scales in pieces of 128, each of which is then scaled.
  static void add_products(thread float* sums, constant Params& p, Region whole, threadgroup float* memory,
                           int lane) {
    for (Region piece = whole; piece.first_k < whole.end_k; piece.first_k = piece.end_k) {
      const i64 block = piece.first_k / kScaleBlock;
      if (p.is_block_scaled) piece.end_k = min<i64>(whole.end_k, (block + 1) * kScaleBlock);
      if (piece.first_k != whole.first_k) barrier();
      Tile::multiply(p, piece, memory, lane);
      for (int i = 0; i < share; ++i) {
        const Place place = place_of(i, lane);
        if (place.row >= whole.rows || place.col >= whole.cols) continue;
        const float scale = read(p.group_scales, whole.row + place.row, block) *
                            read(p.block_scales, (whole.col + place.col) / kScaleBlock, block);
        sums[i] += memory[place.row * Tile::cols + place.col] * scale;
      }
    }
  }
};

}  // namespace matmux::m5
