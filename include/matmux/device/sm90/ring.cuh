// The ring of stages in shared memory, which the producer fills and the consumers empty.
#pragma once

#include "matmux/device/sm90/block.cuh"
#include "matmux/device/sm90/params.hpp"

namespace matmux::sm90 {

/// One role's position in the ring. A stage is k_blocks times: the row operand, then the column operand.
template <Geometry G>
class Ring {
 public:
  MATMUX_DEVICE Ring(int loaded_rows, int stages, int barrier_offset)
      : data_(shared_address(shared_memory())),
        barriers_(data_ + barrier_offset),
        row_bytes_(loaded_rows * kBlockBytes),
        stages_(stages) {}

  /// Called by the whole block, before any other use.
  MATMUX_DEVICE void set_up() const {
    // A warp initialises one barrier at a time, whatever its lanes ask for, so the warps share the work.
    if (const u32 warp = warp_index(); warp < kConsumerWarps && elect_one()) {
      Ring stage = *this;
#pragma unroll 1
      for (stage.slot_ = warp; stage.slot_ < stages_; stage.slot_ += kConsumerWarps) {
        stage.full().init(G.loop.block_scaled ? 1 + 32 : 1);
        // A multicast writes into every block of the group, so a stage is free once all their warps let go.
        stage.empty().init(kReadingWarps * (G.loop.block_scaled ? 32 + kPeers - 1 : kPeers));
      }
      if (warp == kConsumerWarps - 1) gate().init(1);
      publish_mbarrier_init();
    }
    __syncthreads();
    if constexpr (kPeers > 1) cluster_meet();
  }

  MATMUX_DEVICE int stages() const { return stages_; }
  MATMUX_DEVICE u32 block_bytes() const { return row_bytes_ + G.cols * kBlockBytes; }
  MATMUX_DEVICE u32 block_number(int k_block) const { return slot_ * G.k_blocks + k_block; }
  MATMUX_DEVICE u32 rows(int k_block) const { return data_ + block_number(k_block) * block_bytes(); }
  MATMUX_DEVICE u32 cols(int k_block) const { return rows(k_block) + row_bytes_; }
  MATMUX_DEVICE float* scales(int k_block) const {
    constexpr int floats = G.scale_floats();
    return reinterpret_cast<float*>(shared_memory() + (barriers_ - data_)) +
           (int(block_number(k_block)) - int(stages_) * G.k_blocks) * floats;
  }
  MATMUX_DEVICE Mbarrier full() const { return {barriers_ + slot_ * 16}; }
  MATMUX_DEVICE Mbarrier empty() const { return {full().address + 8}; }

  /// Opens when the previous kernel has completed. The producer can look at it, and not be held by it.
  MATMUX_DEVICE Mbarrier gate() const { return {barriers_ + kBarrierBytes - 8}; }

  /// Called by every consumer thread, before it touches global memory.
  MATMUX_DEVICE void pass_gate(const Overlap& overlap) const {
    if (overlap.wait_first) wait_for_previous_kernel();
    if (threadIdx.x == 0) gate().arrive();
    __syncwarp();
  }

  MATMUX_DEVICE bool is_full() const { return full().test(lap_); }
  MATMUX_DEVICE void wait_until_full() const { full().wait(lap_); }
  /// Passes at once on the first lap: a new barrier reports the phase before its first as complete.
  MATMUX_DEVICE void wait_until_empty() const { empty().wait(lap_ ^ 1); }

  /// Called by each consumer warp when it has read the stage.
  MATMUX_DEVICE void let_go() const {
    const u32 peer = Cluster<G>::rank_of(lane(), 0, Cluster<G>::split());
    if constexpr (G.loop.block_scaled) {
      // Each lane has read scales of its own, and so answers for itself.
      empty().arrive();
      if (lane() < kPeers && peer != blockIdx.x % Cluster<G>::kSize) empty().arrive_at_peer(peer);
    } else if constexpr (kPeers == 1) {
      if (lane() == 0) empty().arrive();
    } else {
      if (lane() < kPeers) empty().arrive_at_peer(peer);
    }
  }

  /// Returns by how many stages the position moved: one, or back to the first.
  MATMUX_DEVICE int advance() {
    if (++slot_ < stages_) return 1;
    slot_ = 0;
    lap_ ^= 1;
    return 1 - int(stages_);
  }

  MATMUX_DEVICE void skip(u32 steps) {
    lap_ ^= (slot_ + steps) / stages_ % 2;
    slot_ = (slot_ + steps) % stages_;
  }

 private:
  static constexpr int kConsumerWarps = G.consumers * 4;
  static constexpr int kReadingWarps = G.tiling.turns ? 4 : kConsumerWarps;
  static constexpr int kPeers = G.multicast_size();

  u32 data_, barriers_, row_bytes_, stages_;
  u32 slot_ = 0;
  u32 lap_ = 0;
};

}  // namespace matmux::sm90
