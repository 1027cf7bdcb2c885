// Group and block scales, from global memory through the ring to the promotion.
#pragma once

#include "matmux/device/sm90/producer.cuh"
#include "matmux/device/sm90/wgmma.cuh"

namespace matmux::sm90 {

/// One of the warps that take turns at filling the stages' scales. Its lanes copy them one by one, so they
/// may have any strides. But that takes shared memory's time from wgmma, so TMA brings those of a that lie
/// contiguous along M. Blocks beyond K, which are zero, take the last scale. An operand without such scales
/// gets ones.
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
    const int half = p_.box_n / G.halves;
    const int line = lane() * kGranule;
    const int n = work.n + (line < half ? line : line - half);
    const bool has_b = p_.scales.b.data != nullptr && line < p_.box_n && n < p_.epilogue.n;
    const bool has_a = p_.scales.a.data != nullptr;
    const int height = greater(lesser(int{G.tiling.m}, p_.epilogue.m - work.m), 0);
    const int in_bulk = p_.copies_scales_in_bulk ? height / 4 * 4 : 0;
    const int rows_left = height - in_bulk - int(lane());
    const float* of_a = p_.scales.a.at<const float>(work.m + in_bulk + lane(), 0);
    const float* of_b = p_.scales.b.at<const float>((n + (line < half ? 0 : p_.epilogue.n)) / kScaleBlock, 0);
#pragma unroll 1
    for (int step = work.begin; step < work.end; ++step, ring_.advance()) {
      if (steps_to_turn_-- > 0) continue;
      steps_to_turn_ = warps - 1;
      const auto k_of = [&](int block) {
        return lesser(int(u32(step * G.k_blocks + block) / (kScaleBlock / kBlockDepth)), p_.last_scale_block);
      };
      float rows[G.k_blocks][kRowsALane], granules[G.k_blocks];
#pragma unroll
      for (int block = 0; block < G.k_blocks; ++block) {
        const float* from = of_a + k_of(block) * p_.scales.a.col_stride;
#pragma unroll
        for (int i = 0; i < kRowsALane; ++i, from += 32 * p_.scales.a.row_stride)
          rows[block][i] = has_a && 32 * i < rows_left ? *from : 1;
        granules[block] = has_b ? of_b[k_of(block) * p_.scales.b.col_stride] : 1;
      }
      ring_.wait_until_empty();
      if (in_bulk > 0 && lane() == 0) {
        ring_.full().expect(G.k_blocks * in_bulk * 4);
#pragma unroll
        for (int block = 0; block < G.k_blocks; ++block) {
          bulk_load(shared_address(ring_.scales(block)),
                    of_a - in_bulk + k_of(block) * p_.scales.a.col_stride, in_bulk * 4, ring_.full());
        }
      }
#pragma unroll
      for (int block = 0; block < G.k_blocks; ++block) {
        float* to = ring_.scales(block) + lane();
#pragma unroll
        for (int i = 0; i < kRowsALane; ++i) {
          if (32 * i < rows_left) to[in_bulk + 32 * i] = rows[block][i];
        }
        if (line < G.tiling.n) to[G.tiling.m] = granules[block];
      }
      ring_.full().arrive();
    }
  }

 private:
  static constexpr int kRowsALane = ceil_div(G.tiling.m, 32);
  static constexpr int kGranule = G.scale_granule();
  static constexpr int kBlockDepth = G.block_depth();

  const Params& p_;
  Ring<G> ring_;
  int steps_to_turn_;
};

/// The scales of a thread's accumulators in one slab and K block.
template <Geometry G>
class Factors {
 public:
  MATMUX_DEVICE void read(const float* scales, u32 slab_row) {
    if constexpr (G.loop.block_scaled) {
      const float* of_a = scales;
      const float* of_b = scales + G.tiling.m;
      const u32 row = slab_row + fragment_row();
#pragma unroll
      for (int i = 0; i < 2; ++i)
        rows_[i] = kSwap ? of_b[row / kGranule + 8 * i / kGranule] : of_a[row + 8 * i];
#pragma unroll
      for (int i = 0; i < kCols; ++i) cols_[i] = kSwap ? of_a[i / 2 * 8 + fragment_col() + i % 2] : of_b[i];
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

  float rows_[2];
  float cols_[kCols];
};

}  // namespace matmux::sm90
