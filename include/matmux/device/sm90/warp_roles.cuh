// Warp specialization on Hopper: which warps produce and which consume, and how they hand stages to each
// other.
#pragma once

#include "matmux/device/sm90/geometry.hpp"
#include "matmux/device/sm90/row_gatherer.cuh"
#include "matmux/device/sm90_sm100/producer.cuh"
#include "matmux/device/sm90_sm100/scale_loader.cuh"

namespace matmux::sm90 {

template <Geometry G>
struct WarpRoles {
  using Stages = Pipeline<G.stage()>;
  using Place = Cluster<G.stage()>;

  /// The whole block calls this before it uses the pipeline.
  static MATMUX_DEVICE void init(const Stages& pipeline) {
    // A warp initialises one barrier at a time, however many lanes ask, so the warps share the stages out.
    if (const u32 warp = warp_index(); warp < kConsumerWarps && elect_one()) {
#pragma unroll 1
      for (u32 stage = warp; stage < u32(pipeline.stages()); stage += kConsumerWarps) {
        pipeline.full(stage).init(1 + 32 * kGatherWarps + (kBlockScaled ? 32 : 0));
        // A multicast writes into every block of the group, so all their warps have to release a stage.
        pipeline.empty(stage).init(kReadingWarps * (kBlockScaled ? 32 + kPeers - 1 : kPeers));
      }
      if (warp == kConsumerWarps - 1) pipeline.previous_kernel_done().init(1);
      fence_mbarrier_init();
    }
    __syncthreads();
    if constexpr (kPeers > 1) cluster_sync_relaxed();
  }

  static MATMUX_DEVICE bool is_first_producer_thread() { return threadIdx.x == G.consumers * kWarpgroup; }

  /// Runs `consume(warpgroup)` in each consumer warpgroup, and `produce(warp)` in the warps that follow them.
  template <class Produce, class Consume>
  static MATMUX_DEVICE void specialize(const Produce& produce, const Consume& consume) {
    const u32 warp = warp_index();
    if (warp / 4 == G.consumers) {
      if constexpr (G.rebalances()) setmaxnreg_dec<G.producer_registers()>();
      produce(warp % 4);
    } else {
      if constexpr (G.rebalances()) setmaxnreg_inc<G.consumer_registers()>();
      consume(warp / 4);
    }
  }

  /// What the producer warps after the first do: they bring what TMA cannot.
  template <class Scheduler>
  static MATMUX_DEVICE void load_beside_tma(const Params& p, const Stages& pipeline, u32 warp) {
    if constexpr (kGatherWarps > 0) {
      if (warp > 0 && warp <= kGatherWarps) {
        RowGatherer<G.stage()> gatherer(p, pipeline, warp - 1);
        Scheduler(p).for_each_tile([&](const Tile& tile, bool) { gatherer.load(tile); });
        gatherer.finish();
      }
    }
    if constexpr (kBlockScaled) {
      if (warp > kGatherWarps) {
        ScaleLoader<G.stage()> loader(p, pipeline, warp - 1 - kGatherWarps);
        Scheduler(p).for_each_tile([&](const Tile& tile, bool) { loader.load(tile); });
      }
    }
  }

  /// Each consumer warp calls this when it has finished reading a stage.
  static MATMUX_DEVICE void release(const Stages& stage) {
    const u32 peer = Place::rank_of(lane(), 0, Place::split());
    if constexpr (kBlockScaled) {
      // Each lane has read scales of its own from the stage, so each arrives for itself.
      stage.empty().arrive();
      if (lane() < kPeers && peer != Place::rank()) stage.empty().arrive_at_peer(peer);
    } else if constexpr (kPeers == 1) {
      if (lane() == 0) stage.empty().arrive();
    } else {
      if (lane() < kPeers) stage.empty().arrive_at_peer(peer);
    }
  }

 private:
  static constexpr bool kBlockScaled = G.loop.block_scaled();
  static constexpr int kGatherWarps = G.gather_warps();
  static constexpr int kConsumerWarps = G.consumers * 4;
  static constexpr int kReadingWarps = G.tiling.turns ? 4 : kConsumerWarps;
  static constexpr int kPeers = G.multicast_size();
};

}  // namespace matmux::sm90
