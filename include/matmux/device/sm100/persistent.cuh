// Blackwell's kernel: a persistent, warp-specialized GEMM.
//
//   global memory --TMA--> stages in shared memory --tcgen05.mma--> accumulators in TMEM --epilogue--> c
//                 producer                         issuing thread                        store warps
//
// One block stays on each SM and takes tile after tile from the scheduler. Its three roles run at their own
// pace: tensor memory (TMEM) holds several accumulators, so one tile is stored while the next is multiplied.
//
// The two blocks of a pair take neighbouring tiles. Each loads half of the operand that those share, and the
// first issues the instructions for both.
#pragma once

#include "matmux/device/sm100/issuer.cuh"
#include "matmux/device/sm100/row_store.cuh"
#include "matmux/device/sm100/staged_store.cuh"
#include "matmux/device/sm90_sm100/producer.cuh"
#include "matmux/device/sm90_sm100/scale_loader.cuh"

namespace matmux::sm100 {

template <KernelSpec S>
class Persistent {
  static constexpr Tiling T = S.tiling;
  static constexpr Geometry G{T, S.loop, S.store};
  static constexpr int kStoreWarps = G.store_warps();
  using Scheduler =
      TileScheduler<G.tile, SchedulerPolicy{.persistent = true, .splits_k = true, .flexible_n = T.swap}>;

 public:
  using Params = sm90_sm100::Params;
  static constexpr int threads = G.threads();
  static constexpr int blocks_per_sm = T.blocks_per_sm;

  template <class Hooks>
  static MATMUX_DEVICE void run(const Params& p, const Hooks& hooks) {
    const u32 warp = warp_index();
    if (warp == kStoreWarps && elect_one()) Producer<G.loads>::prefetch_tensormaps(p);
    __syncwarp();
    const Block<G> block(p);
    block.set_up(warp);
    if (warp < kStoreWarps) {
      store(p, block, hooks, warp);
    } else if (warp == kStoreWarps) {
      if (elect_one()) load_operands(p, block);
    } else if (warp == kStoreWarps + 1) {
      if (elect_one()) multiply(p, block);
    } else if constexpr (S.loop.block_scaled()) {
      ScaleLoader<G.tile> loader(p, block.scales(), warp - kStoreWarps - 2);
      Scheduler(p).for_each_tile([&](const Tile& tile, bool) { loader.load(tile); });
    }
    block.tear_down(warp);
  }

 private:
  /// What this block loads of a tile: all its rows, and its share of the columns.
  static MATMUX_DEVICE Tile share_of(Tile tile) {
    (T.swap ? tile.m : tile.n) += Block<G>::rank() * (G.loads.cols / G.halves);
    return tile;
  }

  static MATMUX_DEVICE void load_operands(const Params& p, const Block<G>& block) {
    Producer<G.loads> producer(p, block.operands());
    producer.start(share_of(Scheduler(p).tile()));
    Scheduler(p).for_each_tile(
        [&](const Tile& tile, bool is_last) { producer.load(share_of(tile), is_last); });
    producer.finish();
  }

  static MATMUX_DEVICE void multiply(const Params& p, const Block<G>& block) {
    Issuer<G> issuer(block);
    Scheduler(p).for_each_tile([&](const Tile& tile, bool) { issuer.multiply(tile.steps()); });
    issuer.finish();
  }

  template <class Hooks>
  static MATMUX_DEVICE void store(const Params& p, const Block<G>& block, const Hooks& hooks, u32 warp) {
    using Output = conditional_t<S.store == Store::rows, RowStore<G, EpilogueOf<S>, Hooks>,
                                 StagedStore<G, EpilogueOf<S>, Hooks>>;
    Sums<G> sums(block, warp);
    block.operands().wait_for_previous_kernel(p.pdl);
    const EpilogueOf<S> epilogue(p.epilogue);
    Output output(p, block, sums, epilogue, hooks);
    Scheduler(p).for_each_tile([&](const Tile& tile, bool) { output.write(tile); });
    output.finish();
  }
};

}  // namespace matmux::sm100

template <>
struct matmux::FusedFamily<matmux::Family::sm100_persistent> {
  template <KernelSpec S>
  using Kernel = sm100::Persistent<S>;
  static constexpr int architecture = 100;
};
