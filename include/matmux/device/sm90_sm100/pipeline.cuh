// The load pipeline: a ring of stages in shared memory, which the producer fills and the consumers empty.
// Each stage has a "full" mbarrier, on which TMA counts the bytes that arrive, and an "empty" one, on which
// the consumers release it. The barriers' arrival counts depend on the chip, so each kernel initialises them.
#pragma once

#include "matmux/device/sm90_sm100/cluster.cuh"
#include "matmux/device/sm90_sm100/params.hpp"

namespace matmux::sm90_sm100 {

/// One warp role's position in the pipeline. A stage holds, for each of its K blocks, the row operand and
/// then the column operand. Where b is decoded, it holds all the K blocks of a, and then all the units of b.
template <StageGeometry G>
class Pipeline {
 public:
  MATMUX_DEVICE Pipeline(int loaded_rows, int stages, int barrier_offset)
      : data_(shared_address(shared_memory())),
        barriers_(data_ + barrier_offset),
        row_bytes_(loaded_rows * kBlockBytes),
        stages_(stages) {}

  MATMUX_DEVICE int stages() const { return stages_; }

  // For a b that is decoded.
  MATMUX_DEVICE int loaded_rows() const { return row_bytes_ / kBlockBytes; }
  /// From a unit of b to the next one along K.
  MATMUX_DEVICE u32 unit_stride() const { return u32(loaded_rows()) / kUnitRows * kUnitBytes; }

  MATMUX_DEVICE u32 stage_bytes() const {
    return G.cols * G.tiling.k + round_up(kUnitsPerStage * unit_stride(), kSwizzleRows * kBlockBytes);
  }

  // Addresses in the current stage.
  MATMUX_DEVICE u32 block_bytes() const { return row_bytes_ + G.cols * kBlockBytes; }
  MATMUX_DEVICE u32 rows(int k_block) const { return data_ + block_number(k_block) * block_bytes(); }
  MATMUX_DEVICE u32 cols(int k_block) const {
    return kDecodes ? data_ + index_ * stage_bytes() + k_block * G.cols * kBlockBytes
                    : rows(k_block) + row_bytes_;
  }
  MATMUX_DEVICE u32 units(int k_unit) const { return cols(G.k_blocks) + k_unit * unit_stride(); }
  MATMUX_DEVICE float* scales(int k_block) const {
    constexpr int floats = G.scale_floats();
    return reinterpret_cast<float*>(shared_memory() + (barriers_ - data_)) +
           (int(block_number(k_block)) - int(stages_) * G.k_blocks) * floats;
  }

  MATMUX_DEVICE Mbarrier full() const { return full(index_); }
  MATMUX_DEVICE Mbarrier empty() const { return empty(index_); }
  MATMUX_DEVICE Mbarrier full(u32 stage) const { return {barriers_ + stage * 16}; }
  MATMUX_DEVICE Mbarrier empty(u32 stage) const { return {full(stage).address + 8}; }

  /// This barrier completes when the previous kernel has. griddepcontrol.wait can only block, so the
  /// consumers relay it through here to the producer, which polls between its early loads.
  MATMUX_DEVICE Mbarrier previous_kernel_done() const { return {barriers_ + kBarrierBytes - 8}; }

  /// Every consumer thread calls this before it touches global memory.
  MATMUX_DEVICE void wait_for_previous_kernel(const PdlParams& pdl) const {
    if (pdl.wait_first) griddepcontrol_wait();
    if (threadIdx.x == 0) previous_kernel_done().arrive();
    __syncwarp();
  }

  MATMUX_DEVICE bool is_full() const { return full().test(phase_); }
  MATMUX_DEVICE void wait_until_full() const { full().wait(phase_); }
  /// The first time round this passes at once, because a new barrier reports the phase before its first as
  /// complete.
  MATMUX_DEVICE void wait_until_empty() const { empty().wait(phase_ ^ 1); }

  /// Returns by how many stages the position moved: one forward, or all the way back to the first.
  MATMUX_DEVICE int advance() {
    if (++index_ < stages_) return 1;
    index_ = 0;
    phase_ ^= 1;
    return 1 - int(stages_);
  }

  MATMUX_DEVICE void skip(u32 steps) {
    phase_ ^= (index_ + steps) / stages_ % 2;
    index_ = (index_ + steps) % stages_;
  }

 private:
  static constexpr bool kDecodes = G.loop.decodes_b();
  static constexpr u32 kUnitBytes = G.unit_bytes();
  static constexpr u32 kUnitsPerStage = G.k_units();

  MATMUX_DEVICE u32 block_number(int k_block) const { return index_ * G.k_blocks + k_block; }

  u32 data_, barriers_, row_bytes_, stages_;
  u32 index_ = 0;
  u32 phase_ = 0;
};

}  // namespace matmux::sm90_sm100
