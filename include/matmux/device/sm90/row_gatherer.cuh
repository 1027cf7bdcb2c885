// Brings rows of a from anywhere in the matrix into the pipeline's stages, so that moe() never makes a sorted copy.
#pragma once

#include "matmux/device/sm90_sm100/pipeline.cuh"
#include "matmux/device/sm90_sm100/tile_scheduler.cuh"

namespace matmux::sm90 {

using namespace sm90_sm100;

/// kGatherWarps warps copy with cp.async, and leave the rows in the swizzle that TMA would have given them. Eight
/// neighbouring threads take a row's K block, so together they take one period of the swizzle at a time.
template <StageGeometry G>
class RowGatherer {
 public:
  MATMUX_DEVICE RowGatherer(const Params& params, const Pipeline<G>& pipeline, u32 warp)
      : p_(params), pipeline_(pipeline), thread_(warp * 32 + lane()) {
    griddepcontrol_wait();
  }

  MATMUX_DEVICE void load(const Tile& tile) {
    const int height = min(int{G.tiling.m}, tile.m_end - tile.m);
    const int* sources = p_.groups.rows + tile.m;
    // Two of a's row numbers share a register, since a producer has few.
    u32 rows[ceil_div(kRounds, 2)] = {}, scale_rows[kScaleRounds] = {};
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      if (own_row(i) < height) rows[i / 2] |= u32(sources[own_row(i)]) << i % 2 * 16;
    }
#pragma unroll
    for (int i = 0; i < (G.loop.a.block_scaled ? kScaleRounds : 0); ++i) {
      if (own_scale(i) < height) scale_rows[i] = sources[own_scale(i)];
    }

#pragma unroll 1
    for (int step = tile.k_begin; step < tile.k_end; ++step, pipeline_.advance()) {
      pipeline_.wait_until_empty();
#pragma unroll
      for (int block = 0; block < G.k_blocks; ++block) {
        copy_rows(rows, height, step * G.k_blocks + block, block);
        if constexpr (G.loop.a.block_scaled) copy_scales(scale_rows, height, step * G.k_blocks + block, block);
      }
      // The arrival is made when this thread's copies have landed.
      asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(pipeline_.full().address) : "memory");
    }
  }

  /// A thread's copies must not outlive it.
  static MATMUX_DEVICE void finish() { asm volatile("cp.async.wait_all;" ::: "memory"); }

 private:
  static constexpr int kThreads = 32 * kGatherWarps;
  static constexpr int kRounds = G.tiling.m / kSwizzleRows;
  static constexpr int kScaleRounds = ceil_div(G.tiling.m, kThreads);
  static constexpr int kElementBytes = size_of(G.loop.a.type);
  static_assert(kThreads * 16 == kSwizzleRows * kBlockBytes);

  MATMUX_DEVICE int own_row(int round) const { return round * kSwizzleRows + int(thread_ / 8); }
  MATMUX_DEVICE int own_scale(int round) const { return round * kThreads + int(thread_); }

  /// What lies beyond K is filled with zeros.
  template <class Rows>
  MATMUX_DEVICE void copy_rows(const Rows& rows, int height, int k_block, int in_stage) const {
    const int offset = k_block * kBlockBytes + int(thread_ % 8) * 16;
    const int bytes = max(min(p_.k * kElementBytes - offset, 16), 0);
    const char* from = static_cast<const char*>(p_.gathered.data) + (bytes > 0 ? offset : 0);
    const u32 pitch = u32(p_.gathered.row_stride) * kElementBytes;
    const u32 to = (G.tiling.swap ? pipeline_.cols(in_stage) : pipeline_.rows(in_stage)) + (thread_ ^ thread_ / 8) * 16;
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      u32 pair = rows[i / 2];
      asm volatile("" : "+r"(pair));  // Otherwise the compiler keeps every row's address through the loop.
      asm volatile("{ .reg .pred p; setp.lt.s32 p, %3, %4; @p cp.async.cg.shared.global [%0], [%1], 16, %2; }" ::"r"(
                       to + i * kSwizzleRows * kBlockBytes),
                   "l"(from + u64{i % 2 == 0 ? pair & 0xffff : pair >> 16} * pitch), "r"(bytes), "r"(own_row(i)), "r"(height)
                   : "memory");
    }
  }

  template <class Rows>
  MATMUX_DEVICE void copy_scales(const Rows& rows, int height, int k_block, int in_stage) const {
    const int k = min(k_block * kBlockBytes / kElementBytes / kScaleBlock, p_.last_scale_block);
#pragma unroll
    for (int i = 0; i < kScaleRounds; ++i) {
      if (own_scale(i) < height) {
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(pipeline_.scales(in_stage) + own_scale(i))),
                     "l"(p_.scales.a.at<const float>(rows[i], k))
                     : "memory");
      }
    }
  }

  const Params& p_;
  Pipeline<G> pipeline_;
  u32 thread_;
};

}  // namespace matmux::sm90
