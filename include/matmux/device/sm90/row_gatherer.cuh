// Brings rows of a from anywhere in the matrix into the pipeline's stages, so that moe() never makes a sorted
// copy.
#pragma once

#include "matmux/device/sm90_sm100/pipeline.cuh"
#include "matmux/device/sm90_sm100/tile_scheduler.cuh"

namespace matmux::sm90 {

using namespace sm90_sm100;

/// kGatherWarps warps copy with cp.async, and leave the rows in the swizzle that TMA would have given them.
/// Eight neighbouring threads take a row's K block, so together they take one period of the swizzle at a
/// time.
template <StageGeometry G>
class RowGatherer {
 public:
  MATMUX_DEVICE RowGatherer(const Params& params, const Pipeline<G>& pipeline, u32 warp)
      : p_(params), pipeline_(pipeline), thread_(warp * 32 + lane()) {
    griddepcontrol_wait();
  }

  MATMUX_DEVICE void load(const Tile& tile) {
    // Rows beyond the group's end repeat its last one, which is cheaper than a test for each copy.
    const int last = min(int{G.tiling.m}, tile.m_end - tile.m) - 1;
    const auto source = [&](int row) { return last < 0 ? 0 : u32(p_.groups.rows[tile.m + min(row, last)]); };
    u32 rows[kRounds],
        scales[kScaleRounds];  // in chunks from the start of a, and in floats from that of its scales
#pragma unroll
    for (int i = 0; i < kRounds; ++i)
      rows[i] = source(i * kSwizzleRows + int(thread_ / 8)) * u32(p_.rows_of_a.row_stride / kChunkElements) +
                thread_ % 8;
#pragma unroll
    for (int i = 0; i < kScaleRounds; ++i) scales[i] = source(own_scale(i)) * u32(p_.last_scale_block + 1);

#pragma unroll 1
    for (int step = tile.k_begin; step < tile.k_end; ++step, pipeline_.advance()) {
      pipeline_.wait_until_empty();
      copy_rows(rows, step * G.k_blocks);
#pragma unroll
      for (int block = 0; block < (G.loop.a.block_scaled ? G.k_blocks : 0); ++block)
        copy_scales(scales, step * G.k_blocks + block, block);
      // The arrival is made when this thread's copies have landed.
      asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(pipeline_.full().address)
                   : "memory");
    }
  }

  /// A thread's copies must not outlive it.
  static MATMUX_DEVICE void finish() { asm volatile("cp.async.wait_all;" ::: "memory"); }

 private:
  static constexpr int kThreads = 32 * kGatherWarps;
  static constexpr int kRounds = G.tiling.m / kSwizzleRows;
  static constexpr int kScaleRounds = ceil_div(G.tiling.m, kThreads);
  static constexpr int kChunkElements = 16 / size_of(G.loop.a.type);
  static_assert(kThreads * 16 == kSwizzleRows * kBlockBytes);

  MATMUX_DEVICE int own_scale(int round) const { return round * kThreads + int(thread_); }

  /// What lies beyond K is filled with zeros.
  MATMUX_DEVICE void copy_rows(const u32 (&rows)[kRounds], u32 k_block) const {
    const int chunks_left = p_.k / kChunkElements - int(k_block * 8 + thread_ % 8);
#pragma unroll
    for (int i = 0; i < kRounds * G.k_blocks; ++i) {
      const int round = i / G.k_blocks, block = i % G.k_blocks;
      const u32 to =
          (G.tiling.swap ? pipeline_.cols(block) : pipeline_.rows(block)) + (thread_ ^ thread_ / 8) * 16;
      asm volatile(
          "{ .reg .pred zeros; setp.le.s32 zeros, %2, %3; cp.async.cg.shared.global [%0], [%1], 16, zeros; "
          "}" ::"r"(to + round * kSwizzleRows * kBlockBytes),
          "l"(static_cast<const uint4*>(p_.rows_of_a.data) + (rows[round] + k_block * 8) + block * 8),
          "r"(chunks_left), "r"(block * 8)
          : "memory");
    }
  }

  /// A token's scales are contiguous.
  MATMUX_DEVICE void copy_scales(const u32 (&scales)[kScaleRounds], int k_block, int in_stage) const {
    const u32 k = min(k_block, p_.last_scale_block);
#pragma unroll
    for (int i = 0; i < kScaleRounds; ++i) {
      if (own_scale(i) < G.tiling.m) {
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(
                         shared_address(pipeline_.scales(in_stage) + own_scale(i))),
                     "l"(static_cast<const float*>(p_.scales.a.data) + (scales[i] + k))
                     : "memory");
      }
    }
  }

  const Params& p_;
  Pipeline<G> pipeline_;
  u32 thread_;
};

}  // namespace matmux::sm90
