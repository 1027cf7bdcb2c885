// What a block's warps share: its memory, and the two rings that pass work from one role to the next.
#pragma once

#include "matmux/device/sm100/geometry.hpp"
#include "matmux/device/sm100/tcgen05.cuh"
#include "matmux/device/sm90/block_scales.cuh"

namespace matmux::sm100 {

using sm90::elect_one;
using sm90::lane;
using sm90::Params;
using sm90::shared_address;

template <Geometry G>
class Block {
 public:
  using Operands = sm90::Ring<G.loads>;
  using Scales = sm90::Ring<G.tile>;  ///< the same ring: a block needs the scales of all its columns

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
    if constexpr (G.blocks > 1) sm90::cluster_meet();  // a pair allocates together, so both must have started
    if (warp == kAllocatingWarp) {
      allocate_tensor_memory<G.blocks, kAllocatedCols>(shared_address(&signals().tensor_memory));
    } else if (warp < 4 && elect_one()) {
      warp == 0 ? set_up_signals() : set_up_stages(warp - 1, 3);
      sm90::publish_mbarrier_init();
    }
    meet();
  }

  /// Called by every thread, after its last use.
  MATMUX_DEVICE void tear_down(u32 warp) const {
    meet();
    if (warp == kAllocatingWarp) free_tensor_memory<G.blocks, kAllocatedCols>(signals().tensor_memory);
  }

 private:
  static constexpr int kBufferBytes = G.buffer_bytes();
  static constexpr int kTableBytes = G.table_bytes();
  static constexpr int kAllocatedCols = G.allocated_cols();
  static constexpr int kStoreWarps = G.store_warps();
  static constexpr int kAllocatingWarp = kStoreWarps + 1;
  static constexpr bool kPromotes = G.promotes();

  static MATMUX_DEVICE void meet() {
    __syncwarp();
    fence_before_signal();
    __syncthreads();
    if constexpr (G.blocks > 1) sm90::cluster_meet();
    fence_after_wait();
  }

  MATMUX_DEVICE void set_up_signals() const {
    operands().gate().init(1);
    for (const auto& [full, empty] : signals().accumulators) {
      Mbarrier{shared_address(&full)}.init(1);
      Mbarrier{shared_address(&empty)}.init(G.blocks * kStoreWarps);
    }
    if constexpr (G.store == Store::staged_residual) {
      for (const u64& residual : signals().residuals) Mbarrier{shared_address(&residual)}.init(1);
    }
  }

  /// A stage is filled by the loading thread and by a warp of scales, and the first block of a pair also
  /// hears of the second's. It is emptied by the tensor cores, and by the warps that read its scales.
  MATMUX_DEVICE void set_up_stages(int first, int apart) const {
    Operands ring = operands();
#pragma unroll 1
    for (int stage = 0; stage < stages_; ++stage, ring.advance()) {
      if (stage % apart != first) continue;
      ring.full().init(1 + (kPromotes ? 32 : 0) + (rank() == 0 ? G.blocks - 1 : 0));
      ring.empty().init(1 + (kPromotes ? kStoreWarps : 0));
    }
  }

  int rows_, stages_, barrier_offset_;
  u8* buffers_;
};

/// One role's position in the ring of accumulators, which the tensor cores fill and the store warps empty.
template <Geometry G>
class Accumulators {
 public:
  static constexpr int kCount = G.accumulators();

  MATMUX_DEVICE explicit Accumulators(const Block<G>& block)
      : barriers_(shared_address(block.signals().accumulators)), first_(block.signals().tensor_memory) {}

  MATMUX_DEVICE u32 address() const { return first_ + slot() * G.tile.cols; }
  MATMUX_DEVICE void advance() { ++position_; }

  // For the issuing thread. As in the other ring, the first lap passes at once.
  MATMUX_DEVICE void wait_until_empty() const { wait(empty(), lap() ^ 1); }
  MATMUX_DEVICE void hand_over() const { arrive_after_mma<G.blocks>(full()); }

  // For each store warp.
  MATMUX_DEVICE void wait_until_full() const {
    wait(full(), lap());
    __syncwarp();
  }
  MATMUX_DEVICE void let_go() const {
    fence_before_signal();
    __syncwarp();
    if (lane() == 0) Block<G>::tell_issuer(empty());
    __syncwarp();
  }

 private:
  static MATMUX_DEVICE void wait(Mbarrier barrier, u32 parity) {
    barrier.wait(parity);
    fence_after_wait();
  }

  MATMUX_DEVICE u32 slot() const { return position_ % kCount; }
  MATMUX_DEVICE u32 lap() const { return position_ / kCount % 2; }
  MATMUX_DEVICE Mbarrier full() const { return {barriers_ + slot() * 16}; }
  MATMUX_DEVICE Mbarrier empty() const { return {full().address + 8}; }

  u32 barriers_, first_;
  u32 position_ = 0;
};

}  // namespace matmux::sm100
