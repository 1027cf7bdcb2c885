// Group and block scales, from global memory through the ring to the promotion.
#pragma once

#include "matmux/device/common/hooks.hpp"
#include "matmux/device/sm90/producer.cuh"
#include "matmux/device/sm90/wgmma.cuh"

namespace matmux::sm90 {

/// One of the warps that take turns at filling the stages' scales. Its lanes can copy them one by one, so
/// they may have any strides. But its instructions hold up the consumer warp that shares its scheduler, so
/// TMA brings those of a that lie contiguous along M. Blocks beyond K, which are zero, take the last scale.
/// An operand without such scales gets ones.
template <Geometry G>
class ScaleLoader {
 public:
  MATMUX_DEVICE ScaleLoader(const Params& params, const Ring<G>& ring, int index)
      : p_(params), ring_(ring), steps_to_turn_(index) {
    if (params.overlap.wait_first) wait_for_previous_kernel();
  }

  MATMUX_DEVICE void load(const Work& work) {
    // More warps than stages could get two laps apart, which a barrier's parity cannot tell.
    const int warps = lesser(int{kScaleWarps}, ring_.stages());
    if (steps_to_turn_ >= warps) return;
    const int width = G.tiling.swap ? p_.box_n : G.tiling.n;
    const int half = width / G.halves;
    const int line = lane() % kLanesATurn * kGranule;
    const int n = work.n + (line < half ? line : line - half);
    const bool has_b = p_.scales.b.data != nullptr && line < width && n < p_.epilogue.n;
    const float* of_b = p_.scales.b.at<const float>((n + (line < half ? 0 : p_.epilogue.n)) / kScaleBlock, 0);
    const int height = greater(lesser(int{G.tiling.m}, p_.epilogue.m - work.m), 0);
    const int in_bulk = p_.copies_scales_in_bulk ? height / 4 * 4 : 0;

    float granules[G.k_blocks];
    u32 turn = 0;
#pragma unroll 1
    for (int step = work.begin; step < work.end; ++step, ring_.advance()) {
      if (steps_to_turn_-- > 0) continue;
      steps_to_turn_ = warps - 1;
      if (turn == 0) {
#pragma unroll
        for (int block = 0; block < G.k_blocks; ++block)
          granules[block] =
              has_b ? of_b[k_of(step + lane() / kLanesATurn * warps, block) * p_.scales.b.col_stride] : 1;
      }
      if (in_bulk < height) {
        wait_and_copy(work.m, in_bulk, height, step);
      } else {
        ring_.wait_until_empty();
      }
      if (in_bulk > 0 && elect_one()) request(work.m, in_bulk, step);
#pragma unroll
      for (int block = 0; block < G.k_blocks; ++block) {
        if (lane() / kLanesATurn == turn)
          ring_.scales(block)[G.tiling.m + lane() % kLanesATurn] = granules[block];
      }
      ring_.full().arrive();
      turn = (turn + 1) % (32 / kLanesATurn);
    }
  }

 private:
  static constexpr int kRowsALane = ceil_div(G.tiling.m, 32);
  static constexpr int kGranule = G.scale_granule();
  static constexpr int kBlockDepth = G.block_depth();

  /// The lanes that hold one turn's scales of b. The others hold those of later turns, so that loads are
  /// rare.
  static constexpr int kLanesATurn = G.tiling.n / kGranule;

  MATMUX_DEVICE int k_of(int step, int block) const {
    return lesser(int(u32(step * G.k_blocks + block) / (kScaleBlock / kBlockDepth)), p_.last_scale_block);
  }

  /// Rows `first` to `end` of the tile at `m`. They are loaded before the stage is free.
  MATMUX_DEVICE void wait_and_copy(int m, int first, int end, int step) const {
    const Strided<const void>& of_a = p_.scales.a;
    const int rows_left = end - first - int(lane());
    float rows[G.k_blocks][kRowsALane];
#pragma unroll
    for (int block = 0; block < G.k_blocks; ++block) {
      const float* from = of_a.at<const float>(m + first + lane(), k_of(step, block));
#pragma unroll
      for (int i = 0; i < kRowsALane; ++i, from += 32 * of_a.row_stride)
        rows[block][i] = of_a.data != nullptr && 32 * i < rows_left ? *from : 1;
    }
    ring_.wait_until_empty();
#pragma unroll
    for (int block = 0; block < G.k_blocks; ++block) {
#pragma unroll
      for (int i = 0; i < kRowsALane; ++i) {
        if (32 * i < rows_left) ring_.scales(block)[first + lane() + 32 * i] = rows[block][i];
      }
    }
  }

  MATMUX_DEVICE void request(int m, int rows, int step) const {
    ring_.full().expect(G.k_blocks * rows * 4);
#pragma unroll
    for (int block = 0; block < G.k_blocks; ++block) {
      const float* from =
          static_cast<const float*>(p_.scales.a.data) + m + k_of(step, block) * p_.scales.a.col_stride;
      bulk_load(shared_address(ring_.scales(block)), from, rows * 4, ring_.full());
    }
  }

  const Params& p_;
  Ring<G> ring_;
  int steps_to_turn_;
};

/// Where a thread's scales lie in the current stage: those of its first row, and of its first column.
template <Geometry G>
struct FactorPlaces {
  u32 row, col;

  MATMUX_DEVICE FactorPlaces(const Ring<G>& ring, u32 first_row) {
    const u32 of_a = shared_address(ring.scales(0));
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

/// The scales of a thread's accumulators in one slab and K block.
template <Geometry G>
class Factors {
 public:
  /// Slabs come in order, and the later ones keep the first one's columns.
  MATMUX_DEVICE void read(FactorPlaces<G> places, int block, int slab) {
    if constexpr (G.loop.block_scaled) {
      places.move(block);
#pragma unroll
      for (int i = 0; i < 2; ++i)
        rows_[i] = at(places.row, (slab * kSlabRows + 8 * i) / (kSwap ? kGranule : 1));
#pragma unroll
      for (int i = 0; i < (slab == 0 ? kCols : 0); ++i)
        cols_[i] = kSwap ? at<Vec<2>>(places.col, i / 2 * 4)[i % 2] : at(places.col, i);
    }
  }

  MATMUX_DEVICE float operator[](int i) const {
    if constexpr (!G.loop.block_scaled) return 1;
    return rows_[i / 2 % 2] * cols_[kSwap ? i / 4 * 2 + i % 2 : i / 4 * 8 / kGranule];
  }

 private:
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
