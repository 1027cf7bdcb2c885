// Hopper's kernel for large M: a persistent, warp-specialized GEMM.
//
//   global memory --TMA--> stages in shared memory --wgmma--> accumulators --epilogue--> shared --TMA--> c
//                 producer                          consumer warpgroups
//
// One block stays on each SM and takes tile after tile from the scheduler. Its producer runs ahead, into the
// next tile, while the consumers still store the last one. The blocks of a cluster take neighbouring tiles,
// and multicast the operand that those share. The consumers either cooperate on each tile, or play ping-pong.
#pragma once

#include "matmux/device/sm90/row_store.cuh"
#include "matmux/device/sm90/staged_store.cuh"

namespace matmux::sm90 {

template <KernelSpec S>
class Persistent {
  static constexpr PersistentGeometry kLayout{S.tiling, S.loop, S.store};
  static constexpr Geometry G = kLayout;
  using Roles = WarpRoles<G>;
  using Stages = Pipeline<G.stage()>;
  using Scheduler = TileScheduler<G.stage(), SchedulerPolicy{.persistent = true}>;

  template <class Hooks>
  using Output = conditional_t<S.store == Store::rows, RowStore<kLayout, EpilogueOf<S>, Hooks>,
                               StagedStore<kLayout, EpilogueOf<S>, Hooks>>;

 public:
  using Params = sm90_sm100::Params;
  static constexpr int threads = G.threads();
  static constexpr int blocks_per_sm = 1;

  template <class Hooks>
  static MATMUX_DEVICE void run(const Params& p, const Hooks& hooks) {
    constexpr int barrier_offset = kLayout.data_bytes();
    const Stages pipeline(G.rows, kLayout.stages, barrier_offset);
    if (Roles::is_first_producer_thread()) Producer<G.stage()>::prefetch_tensormaps(p);
    Output<Hooks>::init();
    Roles::init(pipeline);
    Roles::specialize(
        [&](u32 warp) {
          if (warp == 0 && elect_one()) {
            Producer<G.stage()> producer(p, pipeline);
            producer.load_all(Scheduler(p));
            producer.finish();
          }
          Roles::template load_beside_tma<Scheduler>(p, pipeline, warp);
        },
        [&](u32 warpgroup) { consume(p, hooks, pipeline, warpgroup); });
  }

 private:
  static constexpr int kFetchLeadSteps = 12;
  static constexpr int kMostStepsBetweenSends = 8;

  template <class Hooks>
  static MATMUX_DEVICE void consume(const Params& p, const Hooks& hooks, const Stages& pipeline,
                                    u32 warpgroup) {
    pipeline.wait_for_previous_kernel(p.pdl);
    const EpilogueOf<S> epilogue(p.epilogue);
    Output<Hooks> output(p, epilogue, hooks, warpgroup);
    if constexpr (S.tiling.turns) {
      ping_pong(p, pipeline, output, warpgroup);
    } else {
      cooperate(p, pipeline, output, warpgroup);
    }
    output.finish();
  }

  /// Each warpgroup takes some rows of every tile. During a tile's main loop, the store sends the previous
  /// tile's subtiles one at a time, and late in the loop it fetches the inputs of this tile's epilogue. A
  /// test for the right K step would slow every step, so the loop is cut into runs, with those requests in
  /// between.
  template <class AnyOutput>
  static MATMUX_DEVICE void cooperate(const Params& p, const Stages& pipeline, AnyOutput& output,
                                      u32 warpgroup) {
    ConsumerOf<G> consumer(p, pipeline, warpgroup);
    Scheduler(p).for_each_tile([&](const Tile& tile, bool) {
      constexpr int early_runs = max(AnyOutput::kSends, 1);
      const int last_run = output.fetches() ? min(tile.steps() / 2, int{kFetchLeadSteps}) : 0;
      const int short_run = min((tile.steps() - last_run) / (early_runs + 1), int{kMostStepsBetweenSends});
      const int long_run = tile.steps() - last_run - (early_runs - 1) * short_run;

      const int first_row = consumer.first_row();
      const Tile part = S.tiling.swap ? tile.from(0, first_row) : tile.from(first_row, 0);
      // A group's last tile is often short, and a warpgroup with no rows leaves the tensor cores to the
      // others.
      if constexpr (lists_tiles(S.loop.grouping) && !S.tiling.swap) {
        if (part.m >= part.m_end) {
          output.send_all();
          return consumer.skip(tile.steps());
        }
      }
      typename ConsumerOf<G>::Sums sums;
      output.begin(part);
      consumer.start(sums, tile);
#pragma unroll 1
      for (int run = 0; run < early_runs + (output.fetches() ? 1 : 0); ++run) {
        if (run < AnyOutput::kSends) output.send(run);
        if (run == early_runs) output.fetch(part);
        consumer.multiply(sums, run == early_runs ? last_run : run == early_runs - 1 ? long_run : short_run);
      }
      output.write(sums, part);
    });
  }

  /// The two warpgroups take alternate tiles. Named barriers pass the tensor cores from one to the other, so
  /// that each runs its epilogue while the other multiplies.
  template <class AnyOutput>
  static MATMUX_DEVICE void ping_pong(const Params& p, Stages pipeline, AnyOutput& output, u32 warpgroup) {
    constexpr u32 first_barrier = 1 + kMaxConsumers;  // The lower ones are the store's.
    pipeline.skip(warpgroup * p.work.k_steps);
    for (Scheduler scheduler(p, warpgroup); scheduler.has_tile();
         scheduler.advance(2), pipeline.skip(2 * p.work.k_steps)) {
      const Tile tile = scheduler.tile();
      output.begin(tile);
      if (output.fetches()) output.fetch(tile);
      ConsumerOf<G> consumer(p, pipeline, 0);
      typename ConsumerOf<G>::Sums sums;
      consumer.start(sums, tile);
      if (!scheduler.is_first()) bar_sync(first_barrier + warpgroup, 2 * kWarpgroup);
      consumer.multiply_alone(sums, tile.steps(), [&] {
        if (!scheduler.is_last()) bar_arrive(first_barrier + 1 - warpgroup, 2 * kWarpgroup);
      });
      output.write(sums, tile);
    }
  }
};

}  // namespace matmux::sm90

template <>
struct matmux::FusedFamily<matmux::Family::sm90_persistent> {
  template <KernelSpec S>
  using Kernel = sm90::Persistent<S>;
  static constexpr int architecture = 90;
};
