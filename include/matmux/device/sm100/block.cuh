// What a block's warps share: its memory, and the two pipelines that pass work from one role to the next.
#pragma once

#include "matmux/device/sm100/geometry.hpp"
#include "matmux/device/sm100/tcgen05.cuh"
#include "matmux/device/sm90_sm100/pipeline.cuh"

namespace matmux::sm100 {

template <Geometry G>
class Block {
 public:
  using Operands = Pipeline<G.loads>;
  using Scales = Pipeline<G.tile>;  ///< the same pipeline: a block needs the scales of all its columns

  MATMUX_DEVICE explicit Block(const Params& p)
      : rows_(G.tile.tiling.swap ? p.box_n : kLanes),
        stages_(p.stages),
        barrier_offset_(p.barrier_offset),
        buffers_(shared_memory() + stages_ * (rows_ + G.loads.cols) * G.tile.tiling.k) {}

  static MATMUX_DEVICE u32 rank() { return blockIdx.x % G.blocks; }

  /// Signals the barrier at the same place in the block that issues the instructions.
  static MATMUX_DEVICE void tell_issuer(Mbarrier barrier) {
    G.blocks > 1 ? barrier.arrive_at_peer(0) : barrier.arrive();
  }

  MATMUX_DEVICE Operands operands() const { return {rows_, stages_, barrier_offset_}; }
  MATMUX_DEVICE Scales scales() const { return {rows_, stages_, barrier_offset_}; }
  MATMUX_DEVICE u8* buffers() const { return buffers_; }
  MATMUX_DEVICE u8* table() const { return buffers_ + kBufferBytes; }
  MATMUX_DEVICE Signals& signals() const { return *reinterpret_cast<Signals*>(table() + kTableBytes); }

  /// Called by every thread, before any other use.
  MATMUX_DEVICE void set_up(u32 warp) const {
    if constexpr (G.blocks > 1)
      cluster_sync_relaxed();  // a pair allocates together, so both must have started
    if (warp == kAllocatingWarp) {
      tcgen05_alloc<G.blocks, kAllocatedCols>(shared_address(&signals().tmem_address));
    } else if (warp < 4 && elect_one()) {
      warp == 0 ? set_up_signals() : set_up_stages(warp - 1, 3);
      fence_mbarrier_init();
    }
    sync();
  }

  /// Called by every thread, after its last use.
  MATMUX_DEVICE void tear_down(u32 warp) const {
    sync();
    if (warp == kAllocatingWarp) tcgen05_dealloc<G.blocks, kAllocatedCols>(signals().tmem_address);
  }

 private:
  static constexpr int kBufferBytes = G.buffer_bytes();
  static constexpr int kTableBytes = G.table_bytes();
  static constexpr int kAllocatedCols = G.allocated_cols();
  static constexpr int kStoreWarps = G.store_warps();
  static constexpr int kAllocatingWarp = kStoreWarps + 1;
  static constexpr bool kPromotes = G.promotes();

  static MATMUX_DEVICE void sync() {
    __syncwarp();
    tcgen05_fence_before_sync();
    __syncthreads();
    if constexpr (G.blocks > 1) cluster_sync_relaxed();
    tcgen05_fence_after_sync();
  }

  MATMUX_DEVICE void set_up_signals() const {
    operands().previous_kernel_done().init(1);
    for (const auto& [full, empty] : signals().accumulators) {
      Mbarrier{shared_address(&full)}.init(1);
      Mbarrier{shared_address(&empty)}.init(G.blocks * kStoreWarps);
    }
    if constexpr (G.store == Store::staged_residual) {
      for (const u64& residual : signals().residuals) Mbarrier{shared_address(&residual)}.init(1);
    }
  }

  /// A stage's full barrier counts the producer thread, a warp that loads any block scales, and in the first
  /// block of a pair also the second block. Its empty barrier counts the tensor cores, and the warps that
  /// read its scales.
  MATMUX_DEVICE void set_up_stages(int first, int apart) const {
    Operands pipeline = operands();
#pragma unroll 1
    for (int stage = 0; stage < stages_; ++stage, pipeline.advance()) {
      if (stage % apart != first) continue;
      pipeline.full().init(1 + (kPromotes ? 32 : 0) + (rank() == 0 ? G.blocks - 1 : 0));
      pipeline.empty().init(1 + (kPromotes ? kStoreWarps : 0));
    }
  }

  int rows_, stages_, barrier_offset_;
  u8* buffers_;
};

/// One role's position in the pipeline of accumulators, which the tensor cores fill and the store warps
/// empty.
template <Geometry G>
class Accumulators {
 public:
  static constexpr int kCount = G.accumulators();

  MATMUX_DEVICE explicit Accumulators(const Block<G>& block)
      : barriers_(shared_address(block.signals().accumulators)), first_(block.signals().tmem_address) {}

  MATMUX_DEVICE u32 address() const { return first_ + slot() * G.tile.cols; }
  MATMUX_DEVICE void advance() { ++position_; }

  // For the issuing thread. As in the operands' pipeline, every accumulator starts out empty, so the first
  // waits return at once.
  MATMUX_DEVICE void wait_until_empty() const { wait(empty(), phase() ^ 1); }
  MATMUX_DEVICE void hand_over() const { tcgen05_commit<G.blocks>(full()); }

  // For each store warp.
  MATMUX_DEVICE void wait_until_full() const {
    wait(full(), phase());
    __syncwarp();
  }
  MATMUX_DEVICE void release() const {
    tcgen05_fence_before_sync();
    __syncwarp();
    if (lane() == 0) Block<G>::tell_issuer(empty());
    __syncwarp();
  }

 private:
  static MATMUX_DEVICE void wait(Mbarrier barrier, u32 parity) {
    barrier.wait(parity);
    tcgen05_fence_after_sync();
  }

  MATMUX_DEVICE u32 slot() const { return position_ % kCount; }
  MATMUX_DEVICE u32 phase() const { return position_ / kCount % 2; }
  MATMUX_DEVICE Mbarrier full() const { return {barriers_ + slot() * 16}; }
  MATMUX_DEVICE Mbarrier empty() const { return {full().address + 8}; }

  u32 barriers_, first_;
  u32 position_ = 0;
};

}  // namespace matmux::sm100
