// The main loop of both kernels.
#pragma once

#include "matmux/device/sm90/block_scales.cuh"

namespace matmux::sm90 {

/// A warpgroup that multiplies its slabs of the row operand by the whole column operand.
///
/// The tensor cores keep too few bits of an FP8 sum, so each K block starts from zero and is then promoted:
/// added to an FP32 sum by ordinary instructions, while another warpgroup's wgmma runs. Block scales are
/// applied at the same moment. Other products are summed in place.
template <Geometry G>
class Consumer {
 public:
  static constexpr int kValues = G.cols / 2;  ///< of a slab, in each thread
  using Sum = Element<G.loop.sum_type()>;
  using Sums = Sum[G.slabs][kValues];

  MATMUX_DEVICE Consumer(const Ring<G>& ring, u32 index)
      : ring_(ring),
        first_row_(index * G.slabs * kSlabRows),
        rows_(descriptor_address(ring.rows(0) + first_row_ * kBlockBytes)),
        cols_(descriptor_address(ring.cols(0))),
        factors_(ring, first_row_) {}

  MATMUX_DEVICE u32 first_row() const { return first_row_; }

  MATMUX_DEVICE void start(Sums& sums) {
#pragma unroll
    for (int i = 0; i < G.slabs * kValues; ++i) sums[i / kValues][i % kValues] = 0;
    is_full_ = false;
  }

  MATMUX_DEVICE void multiply(Sums& sums, int steps) {
#pragma unroll 1
    for (; steps > 0; --steps) {
      if (!is_full_) ring_.wait_until_full();
      if constexpr (G.promotes) {
        add_promoting(sums);
      } else {
        complete(sums, issue_stage(sums));
      }
    }
  }

  /// With no other warpgroup to fill its pauses, it issues each step before the last one ends. It calls
  /// `hand_over` as the final step begins.
  template <class HandOver>
  MATMUX_DEVICE void multiply_alone(Sums& sums, int steps, const HandOver& hand_over) {
    Ring<G> running = ring_;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      if (!is_full_) ring_.wait_until_full();
      const Ring<G> issued = issue_stage(sums);
      wgmma_wait<1>();
      if (step > 0) running.let_go();
      running = issued;
    }
    hand_over();
    complete(sums, running);
  }

 private:
  static constexpr Operand kRowOperand = G.tiling.swap ? G.loop.b : G.loop.a;
  static constexpr Operand kColOperand = G.tiling.swap ? G.loop.a : G.loop.b;
  using Accumulator = Choose<G.loop.a.type == DType::i8, int, float>;

  struct Partial {
    Accumulator values[kValues];
    Factors<G> factors;
  };

  MATMUX_DEVICE Ring<G> issue_stage(Sums& sums) {
    const Ring<G> stage = ring_;
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < G.k_blocks * G.slabs; ++i) issue(sums[i % G.slabs], i % G.slabs, i / G.slabs, true);
    wgmma_commit();
    look_ahead();
    return stage;
  }

  static MATMUX_DEVICE void complete(Sums& sums, const Ring<G>& stage) {
#pragma unroll
    for (auto& slab : sums) wgmma_wait<0>(slab);
    stage.let_go();
  }

  MATMUX_DEVICE void add_promoting(Sums& sums) {
    const Ring<G> stage = ring_;
    Partial partials[G.k_blocks];
#pragma unroll
    for (int slab = 0; slab < G.slabs; ++slab) {
      // A load that follows a wgmma would wait for it.
#pragma unroll
      for (int block = 0; block < G.k_blocks; ++block) partials[block].factors.read(factors_, block, slab);
#pragma unroll
      for (int block = 0; block < G.k_blocks; ++block) {
        wgmma_begin();
        issue(partials[block].values, slab, block, false);
        wgmma_commit();
      }
      if (slab == G.slabs - 1) look_ahead();
      promote<0>(sums[slab], partials, stage, slab == G.slabs - 1);
    }
  }

  /// While wgmma runs: this takes the barrier's latency, and the addresses, off the path to the next issue.
  MATMUX_DEVICE void look_ahead() {
    const int blocks = ring_.advance() * G.k_blocks;
    const int distance = blocks * int(ring_.block_bytes() / 16);
    factors_.move(blocks);
    rows_ += distance;
    cols_ += distance;
    is_full_ = ring_.is_full();
  }

  MATMUX_DEVICE void issue(Accumulator (&d)[kValues], int slab, int block, bool adds_to_d) const {
    const u32 offset = block * (ring_.block_bytes() / 16);
    const u32 rows = rows_ + offset + slab * kSlabRows * kBlockBytes / 16;
    const u32 cols = cols_ + offset;
#pragma unroll
    for (int part = 0; part < kBlockBytes / kWgmmaBytes; ++part) {
      wgmma<Instruction<kRowOperand, kColOperand>>(d, operand_descriptor<kRowOperand.layout>(rows, part),
                                                   operand_descriptor<kColOperand.layout>(cols, part),
                                                   adds_to_d || part != 0);
    }
  }

  /// Promotes each block as it completes, while the later ones still run.
  template <int kBlock>
  static MATMUX_DEVICE void promote(Sum (&sum)[kValues], Partial (&partials)[G.k_blocks],
                                    const Ring<G>& stage, bool is_last_slab) {
    constexpr int pending = G.k_blocks - 1 - kBlock;
    Partial& partial = partials[kBlock];
    wgmma_wait<pending>(partial.values);
    if (pending == 0 && is_last_slab) stage.let_go();
#pragma unroll
    for (int i = 0; i < kValues; ++i) sum[i] += float(partial.values[i]) * partial.factors[i];
    if constexpr (pending > 0) promote<kBlock + 1>(sum, partials, stage, is_last_slab);
  }

  Ring<G> ring_;
  u32 first_row_;
  u32 rows_, cols_;  ///< descriptor addresses in the current stage
  FactorPlaces<G> factors_;
  bool is_full_;
};

}  // namespace matmux::sm90
