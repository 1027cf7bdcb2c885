// The main loop: one thread that hands the pipeline's stages to the tensor cores.
#pragma once

#include "matmux/device/sm100/block.cuh"
#include "matmux/device/sm100/descriptors.hpp"

namespace matmux::sm100 {

/// Only the first block of a pair issues instructions. In the second, this thread just tells the first when
/// its own stages are full.
template <Geometry G>
class Issuer {
 public:
  MATMUX_DEVICE explicit Issuer(const Block<G>& block) : pipeline_(block.operands()), accumulators_(block) {}

  /// Issues the instructions for one tile.
  MATMUX_DEVICE void multiply(int steps) {
    if (Block<G>::rank() != 0) return relay(steps);
    if constexpr (!kPromotes) accumulators_.wait_until_empty();
#pragma unroll 1
    for (int step = 0; step < steps; ++step, pipeline_.advance()) {
      pipeline_.wait_until_full();
      tcgen05_fence_after_sync();
#pragma unroll
      for (int block = 0; block < G.tile.k_blocks; ++block) {
        if constexpr (kPromotes) accumulators_.wait_until_empty();
        issue(block, !kPromotes && (step > 0 || block > 0));
        if constexpr (kPromotes) hand_over();
      }
      tcgen05_commit<G.blocks>(pipeline_.empty());
    }
    if constexpr (!kPromotes) hand_over();
  }

  /// The tensor cores and the peer block arrive on this block's barriers asynchronously, so the block must
  /// not exit before the last arrival.
  MATMUX_DEVICE void finish() {
#pragma unroll 1
    for (int stage = 0; stage < pipeline_.stages(); ++stage, pipeline_.advance())
      pipeline_.wait_until_empty();
    if (G.blocks > 1 && Block<G>::rank() == 0) {
      for (int i = 0; i < Accumulators<G>::kCount; ++i, accumulators_.advance())
        accumulators_.wait_until_empty();
    }
  }

 private:
  static constexpr bool kPromotes = G.promotes();
  static constexpr Operand kRows = G.tile.tiling.swap ? G.tile.loop.b : G.tile.loop.a;
  static constexpr Operand kCols = G.tile.tiling.swap ? G.tile.loop.a : G.tile.loop.b;
  static constexpr u32 kInstruction = instruction_descriptor(kRows, kCols, G.blocks* kLanes, G.tile.cols);

  MATMUX_DEVICE void relay(int steps) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step, pipeline_.advance()) {
      pipeline_.wait_until_full();
      Block<G>::tell_issuer(pipeline_.full());
    }
  }

  MATMUX_DEVICE void issue(int block, bool adds) const {
    const u64 rows = operand_descriptor(kRows.layout, pipeline_.rows(block));
    const u64 cols = operand_descriptor(kCols.layout, pipeline_.cols(block));
#pragma unroll
    for (int part = 0; part < kBlockBytes / kMmaBytes; ++part) {
      mma<G.blocks, size_of(kRows.type)>(accumulators_.address(), rows + part * descriptor_step(kRows.layout),
                                         cols + part * descriptor_step(kCols.layout), kInstruction,
                                         adds || part > 0);
    }
  }

  MATMUX_DEVICE void hand_over() {
    accumulators_.hand_over();
    accumulators_.advance();
  }

  typename Block<G>::Operands pipeline_;
  Accumulators<G> accumulators_;
};

}  // namespace matmux::sm100
