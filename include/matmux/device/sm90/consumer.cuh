// The main loop of both kernels.
#pragma once

#include "matmux/device/sm90/ring.cuh"
#include "matmux/device/sm90/wgmma.cuh"

namespace matmux::sm90 {

/// A warpgroup that multiplies its slabs of the row operand by the whole column operand.
///
/// The tensor cores keep too few bits of an FP8 sum, so each block of 128 along K starts from zero and is
/// then promoted: added to an FP32 sum by ordinary instructions, while another warpgroup's wgmma runs.
template <Geometry G>
class Consumer {
 public:
  static constexpr int kValues = G.cols / 2;  ///< of a slab, in each thread
  using Sums = float[G.slabs][kValues];

  MATMUX_DEVICE Consumer(const Ring<G>& ring, u32 index)
      : ring_(ring),
        first_row_(index * G.slabs * kSlabRows),
        rows_(descriptor_address(ring.rows(0) + first_row_ * kBlockK)),
        cols_(descriptor_address(ring.cols(0))) {}

  MATMUX_DEVICE u32 first_row() const { return first_row_; }

  MATMUX_DEVICE void multiply(Sums& sums, int steps) {
#pragma unroll
    for (int i = 0; i < G.slabs * kValues; ++i) sums[i / kValues][i % kValues] = 0;

    bool is_full = false;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      if (!is_full) ring_.wait_until_full();
      const Ring<G> stage = ring_;
#pragma unroll
      for (int slab = 0; slab < G.slabs; ++slab) {
        const bool is_last = slab == G.slabs - 1;
        Partials partials;
#pragma unroll
        for (int block = 0; block < G.k_blocks; ++block)
          issue(partials[block], slab, stage.block_number(block));
        if (is_last) {
          // Looking ahead while wgmma runs takes the barrier's latency off the path to the next issue.
          ring_.advance();
          is_full = ring_.is_full();
        }
        promote<0>(sums[slab], partials, stage, is_last);
      }
    }
  }

 private:
  using Partials = float[G.k_blocks][kValues];

  MATMUX_DEVICE void issue(float (&partial)[kValues], int slab, u32 block_number) const {
    const u32 offset = block_number * (ring_.block_bytes() / 16);
    const u32 rows = rows_ + offset + slab * kSlabRows * kBlockK / 16;
    const u32 cols = cols_ + offset;
    wgmma_begin();
#pragma unroll
    for (int k = 0; k < kBlockK; k += kWgmmaK) {
      wgmma(partial, operand_descriptor(rows + k / 16), operand_descriptor(cols + k / 16), k != 0);
    }
    wgmma_commit();
  }

  /// Promotes each block as it completes, while the later ones still run.
  template <int kBlock>
  static MATMUX_DEVICE void promote(float (&sum)[kValues], Partials& partials, const Ring<G>& stage,
                                    bool is_last_slab) {
    constexpr int pending = G.k_blocks - 1 - kBlock;
    wgmma_wait<pending>(partials[kBlock]);
    if (pending == 0 && is_last_slab) stage.let_go();
#pragma unroll
    for (int i = 0; i < kValues; ++i) sum[i] += partials[kBlock][i];
    if constexpr (pending > 0) promote<kBlock + 1>(sum, partials, stage, is_last_slab);
  }

  Ring<G> ring_;
  u32 first_row_;
  u32 rows_, cols_;  ///< descriptor addresses in the first stage
};

}  // namespace matmux::sm90
