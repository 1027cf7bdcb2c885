// Brings group and block scales from global memory into the pipeline's stages.
#pragma once

#include "matmux/device/common/quantize.hpp"
#include "matmux/device/sm90_sm100/pipeline.cuh"
#include "matmux/device/sm90_sm100/tile_scheduler.cuh"
#include "matmux/device/sm90_sm100/tma.cuh"

namespace matmux::sm90_sm100 {

/// One of the warps that fill the scales of successive stages in rotation. Its lanes can copy
/// scales one by one, so those may have any strides. But its instructions take issue slots from the consumer
/// warp on the same scheduler, so TMA brings the scales of a wherever they are contiguous along M.
///
/// K blocks beyond the end of K hold zeros, and take the last scale. An operand without such scales gets
/// ones.
template <StageGeometry G>
class ScaleLoader {
 public:
  MATMUX_DEVICE ScaleLoader(const Params& params, const Pipeline<G>& pipeline, int index)
      : p_(params), pipeline_(pipeline), steps_to_turn_(index) {
    if (params.pdl.wait_first) griddepcontrol_wait();
  }

  MATMUX_DEVICE void load(const Tile& tile) {
    // More warps than stages could get two phases apart, which a barrier's parity cannot tell apart.
    const int warps = min(int{kWarps}, pipeline_.stages());
    if (steps_to_turn_ >= warps) return;
    const int width = G.tiling.swap ? p_.box_n : G.tiling.n;
    const int half = width / G.halves;
    const int line = lane() % kLanesATurn * kGranule;
    const int n = tile.n + (line < half ? line : line - half);
    const bool has_b = p_.scales.b.data != nullptr && line < width && n < tile.n_end;
    const float* of_b =
        p_.scales.b.at<const float>((n + (line < half ? 0 : tile.n_end)) / kScaleBlock, 0, tile.group.b);
    const int height = !kLoadsRows ? 0 : max(min(int{G.tiling.m}, tile.m_end - tile.m), 0);
    const int in_bulk = p_.copies_scales_in_bulk ? height / 4 * 4 : 0;

    float granules[G.k_blocks];
    u32 turn = 0;
#pragma unroll 1
    for (int step = tile.k_begin; step < tile.k_end; ++step, pipeline_.advance()) {
      if (steps_to_turn_-- > 0) continue;
      steps_to_turn_ = warps - 1;
      if (turn == 0) {
#pragma unroll
        for (int block = 0; block < G.k_blocks; ++block)
          granules[block] =
              has_b ? of_b[k_of(step + lane() / kLanesATurn * warps, block) * p_.scales.b.col_stride] : 1;
      }
      if constexpr (G.loop.quantizes_a()) {
        wait_and_quantize(tile, step);
      } else if (in_bulk < height) {
        wait_and_copy(tile, in_bulk, height, step);
      } else {
        pipeline_.wait_until_empty();
      }
      if (in_bulk > 0 && elect_one()) request(tile, in_bulk, step);
#pragma unroll
      for (int block = 0; block < G.k_blocks; ++block) {
        if (lane() / kLanesATurn == turn)
          pipeline_.scales(block)[G.tiling.m + lane() % kLanesATurn] = granules[block];
      }
      pipeline_.full().arrive();
      turn = (turn + 1) % (32 / kLanesATurn);
    }
  }

 private:
  static constexpr int kWarps = G.scale_warps();
  /// Rows that TMA does not load bring their own scales, and a decoding consumer reads only those of b.
  static constexpr bool kLoadsRows = G.loop.loads_a_by_tma() && !G.loop.decodes_b();
  static constexpr int kRowsALane = ceil_div(G.tiling.m, 32);
  static constexpr int kGranule = G.scale_granule();
  static constexpr int kBlockDepth = G.block_depth();

  /// The lanes that hold one turn's scales of b. The others hold those of later turns, so that loads are
  /// rare.
  static constexpr int kLanesATurn = G.tiling.n / kGranule;

  MATMUX_DEVICE int k_of(int step, int block) const {
    return min(int(u32(step * G.k_blocks + block) / (kScaleBlock / kBlockDepth)), p_.last_scale_block);
  }

  /// Rows `first` to `end` of a tile. They are loaded before the stage is free.
  MATMUX_DEVICE void wait_and_copy(const Tile& tile, int first, int end, int step) const {
    const Strided<const void>& of_a = p_.scales.a;
    const int rows_left = end - first - int(lane());
    float rows[G.k_blocks][kRowsALane];
#pragma unroll
    for (int block = 0; block < G.k_blocks; ++block) {
      const float* from = of_a.at<const float>(tile.m + first + lane(), k_of(step, block), tile.group.a);
#pragma unroll
      for (int i = 0; i < kRowsALane; ++i, from += 32 * of_a.row_stride)
        rows[block][i] = of_a.data != nullptr && 32 * i < rows_left ? *from : 1;
    }
    pipeline_.wait_until_empty();
#pragma unroll
    for (int block = 0; block < G.k_blocks; ++block) {
#pragma unroll
      for (int i = 0; i < kRowsALane; ++i) {
        if (32 * i < rows_left) pipeline_.scales(block)[first + lane() + 32 * i] = rows[block][i];
      }
    }
  }

  /// A pair's one row, four values to a lane. It is the first of its tile, which the swizzle leaves in order.
  MATMUX_DEVICE void wait_and_quantize(const Tile& tile, int step) const {
    using Wide = Element<G.loop.wide_a>;
    using Narrow = Element<G.loop.a.type>;
    Vec<4, Wide> loaded[G.k_blocks] = {};
#pragma unroll
    for (int block = 0; block < G.k_blocks; ++block) {
      const int k = (step * G.k_blocks + block) * kScaleBlock + 4 * int(lane());
      if (k < p_.k)
        loaded[block] =
            *reinterpret_cast<const Vec<4, Wide>*>(p_.rows_of_a.at<const Wide>(0, 0, tile.group.a) + k);
    }
    Vec<4, Narrow> values[G.k_blocks];
    float scales[G.k_blocks];
#pragma unroll
    for (int block = 0; block < G.k_blocks; ++block) {
      float peak = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) peak = raise_peak(peak, to_float(loaded[block][i]), G.loop.a.type);
      scales[block] =
          scale_for(__uint_as_float(__reduce_max_sync(~0U, __float_as_uint(peak))), G.loop.a.type);
      const float inverse = __frcp_rn(scales[block]);
      Vec<4> scaled;
#pragma unroll
      for (int i = 0; i < 4; ++i) scaled[i] = to_float(loaded[block][i]) * inverse;
      values[block] = rounded<Narrow>(scaled);
    }
    pipeline_.wait_until_empty();
#pragma unroll
    for (int block = 0; block < G.k_blocks; ++block) {
      static_cast<Vec<4, Narrow>*>(__cvta_shared_to_generic(pipeline_.cols(block)))[lane()] = values[block];
      if (lane() == 0) *pipeline_.scales(block) = scales[block];
    }
    fence_proxy_async();
  }

  MATMUX_DEVICE void request(const Tile& tile, int rows, int step) const {
    pipeline_.full().expect(G.k_blocks * rows * 4);
#pragma unroll
    for (int block = 0; block < G.k_blocks; ++block) {
      const float* from = p_.scales.a.at<const float>(0, k_of(step, block), tile.group.a) + tile.m;
      bulk_load(shared_address(pipeline_.scales(block)), from, rows * 4, pipeline_.full());
    }
  }

  const Params& p_;
  Pipeline<G> pipeline_;
  int steps_to_turn_;
};

}  // namespace matmux::sm90_sm100
