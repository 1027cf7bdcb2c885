// Hopper's kernel for small M, whose job is to stream b at the speed of the memory.
//
//   global memory --TMA--> stages --wgmma--> accumulators --> partial sums in shared memory --epilogue--> c
//                 producer         consumer warpgroups        added over the cluster's splits of K
//
// It is warp-specialized like the persistent kernel, but a block has only one tile. The operands are mostly
// swapped, so that the few rows of a take wgmma's flexible side. A block then loads box_n lines of b, a
// number chosen at launch to give every SM an equal share; wgmma reads whole MMA tiles regardless, and the
// surplus is dropped. The blocks of a cluster split K, and add their partial sums through distributed shared
// memory, always in the order of their ranks, so that the result does not depend on timing.
//
// For the down product of a few tokens in moe(), the blocks of a cluster split a token's experts instead of
// K, so the same addition is also the layer's weighted sum.
#pragma once

#include "matmux/device/sm90/consumer.cuh"
#include "matmux/device/sm90_sm100/epilogue_inputs.cuh"

namespace matmux::sm90 {

template <KernelSpec S>
class Skinny {
  static constexpr Tiling T = S.tiling;
  static constexpr SkinnyGeometry kLayout{T, S.loop};
  static constexpr Geometry G = kLayout;
  using Roles = WarpRoles<G>;
  using Stages = Pipeline<G.stage()>;
  using Scheduler = TileScheduler<G.stage(), SchedulerPolicy{.splits_k = true, .flexible_n = true}>;
  using Place = Cluster<G.stage()>;
  using Sum = typename ConsumerOf<G>::Sum;

 public:
  using Params = sm90_sm100::Params;
  static constexpr int threads = G.threads();
  static constexpr int blocks_per_sm = T.blocks_per_sm;

  template <class Hooks>
  static MATMUX_DEVICE void run(const Params& p, const Hooks& hooks) {
    if (Roles::is_first_producer_thread()) Producer<G.stage()>::prefetch_tensormaps(p);
    const Stages pipeline(T.swap ? p.box_n : T.m, p.stages, p.barrier_offset);
    Roles::init(pipeline);
    Roles::specialize([&](u32 warp) { produce(p, pipeline, warp); },
                      [&](u32 warpgroup) { consume(p, hooks, pipeline, warpgroup); });
  }

 private:
  using Sums = typename ConsumerOf<G>::Sums;
  static constexpr bool kSumsPairs = S.loop.grouping == Grouping::summed_pairs;
  static constexpr int kConsumerThreads = G.consumer_threads();
  static constexpr bool kHasSpareRegisters = G.consumer_registers() - G.registers_needed() >= 24;
  static constexpr int kPitch = kLayout.partial_pitch();

  static constexpr int kSliceFloats = T.m * kPitch;

  /// Each expert has its own scales and bias, so they are applied before the pairs are added, and not after.
  struct EpilogueAfterPairs : EpilogueOf<S> {
    MATMUX_DEVICE explicit EpilogueAfterPairs(const EpilogueParams& params) : EpilogueOf<S>(params) {}
    static MATMUX_DEVICE typename EpilogueOf<S>::Column column(i64 /*n*/, const Group& /*group*/) {
      return {1, 0};
    }
  };
  using LastEpilogue = conditional_t<kSumsPairs, EpilogueAfterPairs, EpilogueOf<S>>;

  static MATMUX_DEVICE Sum* partials() { return reinterpret_cast<Sum*>(shared_memory()); }
  static MATMUX_DEVICE void sync_consumers() { bar_sync(1, kConsumerThreads); }

  static MATMUX_DEVICE void produce(const Params& p, const Stages& pipeline, u32 warp) {
    Producer<G.stage()> producer(p, pipeline);
    if (warp == 0 && elect_one()) producer.load_all(Scheduler(p));
    Roles::template load_beside_tma<Scheduler>(p, pipeline, warp);
    // A cluster barrier counts every thread, so these warps take part in both of the consumers' syncs.
    if constexpr (T.split_k > 1) {
      __syncwarp();
      cluster_sync_relaxed();
      cluster_sync_relaxed();
    }
    if (warp == 0 && elect_one()) producer.finish();
  }

  template <class Hooks>
  static MATMUX_DEVICE void consume(const Params& p, const Hooks& hooks, const Stages& pipeline,
                                    u32 warpgroup) {
    ConsumerOf<G> consumer(p, pipeline, warpgroup);
    Tile tile = Scheduler(p).tile();
    if constexpr (kSumsPairs)
      tile.m_end = 1;  // The token has a row of c even if this pair's expert is not here.
    const simt::Region region = tile.region(T.m, p.box_n / G.halves, p.box_n / 2);
    pipeline.wait_for_previous_kernel(p.pdl);
    const LastEpilogue epilogue(p.epilogue);
    const simt::RowWriter<T.m, T.n / G.halves, kConsumerThreads, T.split_k, LastEpilogue, Hooks> writer(
        epilogue, hooks, threadIdx.x, Place::split());

    const auto multiply = [&] {
      Sums sums;
      if constexpr (kSumsPairs) {
        add_pairs(p, consumer, warpgroup % T.slices, sums);
      } else {
        consumer.start(sums, tile);
        consumer.multiply(sums, tile.steps());
      }
      sync_consumers();  // the sums overwrite the stages
      share(sums, consumer.first_row(), warpgroup % T.slices);
      T.split_k > 1 ? cluster_sync() : sync_consumers();
    };
    if (kHasSpareRegisters && writer.takes_one_batch()) {
      writer.write_after(region, PartialSums{}, multiply);
    } else {
      simt::prefetch_inputs(epilogue, region, threadIdx.x, kConsumerThreads);
      __syncwarp();
      multiply();
      writer.write(region, PartialSums{});
    }
    if constexpr (T.split_k > 1) cluster_sync_relaxed();  // peers may still be reading this block's sums
  }

  /// The weighted sum of this block's share of a token's pairs.
  static MATMUX_DEVICE void add_pairs(const Params& p, ConsumerOf<G>& consumer, u32 slice, Sums& total) {
    const EpilogueOf<S> epilogue(p.epilogue);
    const Routing& routing = p.groups.routing;
#pragma unroll
    for (int i = 0; i < G.mma_tiles * 4; ++i) total[i / 4][i % 4] = 0;
    Scheduler(p).for_each_tile([&](const Tile& tile, bool) {
      if (tile.steps() == 0) return;
      const int token = tile.group.c;
      const float weight =
          routing.weights.read(routing.weight_type, token, tile.group.a - token * routing.top_k());
      typename EpilogueOf<S>::Column columns[2 * G.mma_tiles];
#pragma unroll
      for (int i = 0; i < 2 * G.mma_tiles; ++i)
        columns[i] = inputs_of_line<true>(
            epilogue, tile, consumer.first_row() + i / 2 * kMmaRows + i % 2 * 8 + fragment_row());
      Sums sums;
      consumer.start(sums, tile);
      consumer.multiply(sums, tile.steps());
      // The pair's one row is the first of wgmma's columns, which is every other value.
#pragma unroll
      for (int i = 0; i < 2 * G.mma_tiles; ++i) {
        total[i / 2][i % 2 * 2] +=
            weight *
            epilogue.linear(sums[i / 2][i % 2 * 2], 1, {columns[i].scale, slice == 0 ? columns[i].bias : 0});
      }
    });
  }

  /// Lays the block's sums out in shared memory, in c's orientation.
  static MATMUX_DEVICE void share(const Sums& sums, int first_row, int slice) {
    constexpr int row_step = T.swap ? 1 : kPitch;
    constexpr int col_step = T.swap ? kPitch : 1;
    Sum* corner = partials() + slice * kSliceFloats + (first_row + fragment_row()) * row_step +
                  fragment_col() * col_step;
#pragma unroll
    for (int mma_tile = 0; mma_tile < G.mma_tiles; ++mma_tile) {
#pragma unroll
      for (int i = 0; i < ConsumerOf<G>::kValues; i += 2) {
        Sum* to = corner + (mma_tile * kMmaRows + i % 4 * 4) * row_step + i / 4 * 8 * col_step;
        if constexpr (T.swap) {
          to[0] = sums[mma_tile][i];
          to[col_step] = sums[mma_tile][i + 1];
        } else {
          *reinterpret_cast<Vec<2, Sum>*>(to) = {{sums[mma_tile][i], sums[mma_tile][i + 1]}};
        }
      }
    }
  }

  /// Adds the partial sums of every split and slice of K, in the order of K's splits and then of the slices.
  struct PartialSums {
    template <int kWidth>
    MATMUX_DEVICE Vec<kWidth, Sum> read(int row, int col) const {
      using Part = Vec<kWidth, Sum>;
      Part sum;
#pragma unroll
      for (u32 index = 0; index < T.split_k * T.slices; ++index) {
        const Sum* own = partials() + index % T.slices * kSliceFloats + row * kPitch + col;
        const u32 rank = Place::rank_of(Place::m(), Place::n(), index / T.slices);
        const Part part = T.split_k > 1 ? load_from_peer<Part>(mapa(shared_address(own), rank))
                                        : *reinterpret_cast<const Part*>(own);
#pragma unroll
        for (int i = 0; i < kWidth; ++i) sum[i] = index == 0 ? part[i] : sum[i] + part[i];
      }
      return sum;
    }
  };
};

}  // namespace matmux::sm90

template <>
struct matmux::FusedFamily<matmux::Family::sm90_skinny> {
  template <KernelSpec S>
  using Kernel = sm90::Skinny<S>;
  static constexpr int architecture = 90;
};
