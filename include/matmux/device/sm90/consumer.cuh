// The main loop of both Hopper kernels, for operands that wgmma reads from shared memory.
#pragma once

#include "matmux/device/sm90/decoding_consumer.cuh"
#include "matmux/device/sm90/promotion_scales.cuh"
#include "matmux/device/sm90/warp_roles.cuh"

namespace matmux::sm90 {

/// A warpgroup that multiplies its MMA tiles of the row operand by the whole column operand.
///
/// The tensor cores keep too few bits of an FP8 sum, so each K block starts from zero and is then promoted:
/// added to an FP32 sum by ordinary instructions, while another warpgroup's wgmma runs. Block scales are
/// applied at the same moment. Other products are summed in place.
template <Geometry G>
class Consumer {
  using Stages = Pipeline<G.stage()>;

 public:
  static constexpr int kValues = G.cols / 2;  ///< of an MMA tile, in each thread
  using Sum = Element<G.loop.sum_type()>;
  using Sums = Sum[G.mma_tiles][kValues];

  MATMUX_DEVICE Consumer(const Params& /*params*/, const Stages& pipeline, u32 warpgroup)
      : pipeline_(pipeline),
        first_row_(warpgroup * kRowsApart),
        rows_(descriptor_address(pipeline.rows(0) + first_row_ * kBlockBytes)),
        cols_(descriptor_address(pipeline.cols(0))),
        scale_addresses_(pipeline, first_row_) {}

  MATMUX_DEVICE u32 first_row() const { return first_row_; }

  MATMUX_DEVICE void start(Sums& sums, const Tile& /*tile*/) {
#pragma unroll
    for (int i = 0; i < G.mma_tiles * kValues; ++i) sums[i / kValues][i % kValues] = 0;
    is_full_ = false;
  }

  MATMUX_DEVICE void multiply(Sums& sums, int steps) {
#pragma unroll 1
    for (; steps > 0; --steps) {
      if (!is_full_) pipeline_.wait_until_full();
      if constexpr (G.promotes) {
        add_promoting(sums);
      } else {
        complete(sums, issue_stage(sums));
      }
    }
  }

  /// Releases stages unread.
  MATMUX_DEVICE void skip(int steps) {
#pragma unroll 1
    for (; steps > 0; --steps) {
      pipeline_.wait_until_full();
      WarpRoles<G>::release(pipeline_);
      look_ahead();
    }
  }

  /// For ping-pong. No other warpgroup keeps the tensor cores busy between this one's K steps, so it issues
  /// each step before the previous one ends. It calls `hand_over` as the final step begins.
  template <class HandOver>
  MATMUX_DEVICE void multiply_alone(Sums& sums, int steps, const HandOver& hand_over) {
    Stages running = pipeline_;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      if (!is_full_) pipeline_.wait_until_full();
      const Stages issued = issue_stage(sums);
      wgmma_wait<1>();
      if (step > 0) WarpRoles<G>::release(running);
      running = issued;
    }
    hand_over();
    complete(sums, running);
  }

 private:
  static constexpr int kRowsApart = G.consumer_row_stride();
  static constexpr int kMmaTilesApart = G.mma_tile_stride();
  static constexpr Operand kRowOperand = G.tiling.swap ? G.loop.b : G.loop.a;
  static constexpr Operand kColOperand = G.tiling.swap ? G.loop.a : G.loop.b;
  using Accumulator = conditional_t<G.loop.a.type == DType::i8, int, float>;

  struct Partial {
    Accumulator values[kValues];
    PromotionScales<G> scales;
  };

  MATMUX_DEVICE Stages issue_stage(Sums& sums) {
    const Stages stage = pipeline_;
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < G.k_blocks * G.mma_tiles; ++i)
      issue(sums[i % G.mma_tiles], i % G.mma_tiles, i / G.mma_tiles, true);
    wgmma_commit();
    look_ahead();
    return stage;
  }

  static MATMUX_DEVICE void complete(Sums& sums, const Stages& stage) {
#pragma unroll
    for (auto& mma_tile : sums) wgmma_wait<0>(mma_tile);
    WarpRoles<G>::release(stage);
  }

  MATMUX_DEVICE void add_promoting(Sums& sums) {
    const Stages stage = pipeline_;
    Partial partials[G.k_blocks];
#pragma unroll
    for (int mma_tile = 0; mma_tile < G.mma_tiles; ++mma_tile) {
      // Scales are read first, because a load from shared memory that follows a wgmma waits for it.
#pragma unroll
      for (int block = 0; block < G.k_blocks; ++block)
        partials[block].scales.read(scale_addresses_, block, mma_tile);
#pragma unroll
      for (int block = 0; block < G.k_blocks; ++block) {
        wgmma_fence();
        issue(partials[block].values, mma_tile, block, false);
        wgmma_commit();
      }
      if (mma_tile == G.mma_tiles - 1) look_ahead();
      promote<0>(sums[mma_tile], partials, stage, mma_tile == G.mma_tiles - 1);
    }
  }

  /// Moves to the next stage and polls its barrier while wgmma still runs, so that neither delays the next
  /// issue.
  MATMUX_DEVICE void look_ahead() {
    const int blocks = pipeline_.advance() * G.k_blocks;
    const int distance = blocks * int(pipeline_.block_bytes() / 16);
    scale_addresses_.move(blocks);
    rows_ += distance;
    cols_ += distance;
    is_full_ = pipeline_.is_full();
  }

  MATMUX_DEVICE void issue(Accumulator (&d)[kValues], int mma_tile, int block, bool adds_to_d) const {
    const u32 offset = block * (pipeline_.block_bytes() / 16);
    const u32 rows = rows_ + offset + mma_tile * kMmaTilesApart * kBlockBytes / 16;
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
  static MATMUX_DEVICE void promote(Sum (&sum)[kValues], Partial (&partials)[G.k_blocks], const Stages& stage,
                                    bool is_last_mma_tile) {
    constexpr int pending = G.k_blocks - 1 - kBlock;
    Partial& partial = partials[kBlock];
    wgmma_wait<pending>(partial.values);
    if (pending == 0 && is_last_mma_tile) WarpRoles<G>::release(stage);
#pragma unroll
    for (int i = 0; i < kValues; ++i) sum[i] += float(partial.values[i]) * partial.scales[i];
    if constexpr (pending > 0) promote<kBlock + 1>(sum, partials, stage, is_last_mma_tile);
  }

  Stages pipeline_;
  u32 first_row_;
  u32 rows_, cols_;  ///< descriptor addresses in the current stage
  ScaleAddresses<G> scale_addresses_;
  bool is_full_;
};

template <Geometry G>
using ConsumerOf = conditional_t<G.loop.decodes_b(), DecodingConsumer<G>, Consumer<G>>;

}  // namespace matmux::sm90
