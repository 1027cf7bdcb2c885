// The Blackwell kernel. One block stays on each SM and walks the tiles, in three roles that run at their own
// pace: a thread loads operands into a ring in shared memory; another has the tensor cores sum them into a
// ring of accumulators in tensor memory; and warps store one tile from there while the next is multiplied.
//
// The two blocks of a pair take neighbouring tiles. Each loads half of the operand that those share, and the
// first issues the instructions for both.
#pragma once

#include "matmux/device/sm100/issuer.cuh"
#include "matmux/device/sm100/row_store.cuh"
#include "matmux/device/sm100/staged_store.cuh"

namespace matmux::sm100 {

template <Tiling T, Mainloop L, Store kStore, class Known>
class Persistent {
  static constexpr Geometry G{T, L, kStore};
  static constexpr int kStoreWarps = G.store_warps();
  using Place = sm90::Cluster<G.tile>;
  using Work = sm90::Work;

 public:
  using Params = sm90::Params;
  static constexpr int threads = G.threads();
  static constexpr int blocks_per_sm = T.blocks_per_sm;

  template <class Hooks>
  static MATMUX_DEVICE void run(const Params& p, const Hooks& hooks) {
    const u32 warp = sm90::warp_index();
    if (warp == kStoreWarps && elect_one()) {
      sm90::prefetch_descriptor(p.b.whole);
      sm90::prefetch_descriptor(p.a.whole);
    }
    __syncwarp();
    const Block<G> block(p);
    block.set_up(warp);
    if (warp < kStoreWarps) {
      store(p, block, hooks, warp);
    } else if (warp == kStoreWarps) {
      if (elect_one()) load_operands(p, block);
    } else if (warp == kStoreWarps + 1) {
      if (elect_one()) multiply(p, block);
    } else if constexpr (L.block_scaled) {
      sm90::ScaleLoader<G.tile> loader(p, block.scales(), warp - kStoreWarps - 2);
      for_each_tile(p, [&](const Work& work, bool) { loader.load(work); });
    }
    block.tear_down(warp);
  }

 private:
  /// Where K is split, each row of the grid fills one plane of partial sums. At an edge, the second tile of a
  /// pair may lie wholly outside c.
  static MATMUX_DEVICE Work work_at(const Params& p, u32 position) {
    const TileIndex tile = p.order[position];
    const int begin = blockIdx.y * p.split_steps;
    return {.m = int(tile.m * T.cluster_m + Place::m()) * T.m,
            .n = int(tile.n * T.cluster_n + Place::n()) * ((T.swap ? p.box_n : T.n) / G.tile.halves),
            .begin = begin,
            .end = lesser(begin + p.split_steps, p.k_steps)};
  }

  template <class Visit>
  static MATMUX_DEVICE void for_each_tile(const Params& p, const Visit& visit) {
#pragma unroll 1
    for (u32 position = Place::index(); position < p.order.size(); position += Place::count())
      visit(work_at(p, position), position + Place::count() >= p.order.size());
  }

  /// What this block loads of a tile: all its rows, and its share of the columns.
  static MATMUX_DEVICE Work share_of(Work work) {
    (T.swap ? work.m : work.n) += Block<G>::rank() * (G.loads.cols / G.halves);
    return work;
  }

  static MATMUX_DEVICE void load_operands(const Params& p, const Block<G>& block) {
    sm90::Producer<G.loads> producer(p, block.operands());
    producer.start(share_of(work_at(p, Place::index())));
    for_each_tile(p, [&](const Work& work, bool is_last) { producer.load(share_of(work), is_last); });
    producer.finish();
  }

  static MATMUX_DEVICE void multiply(const Params& p, const Block<G>& block) {
    Issuer<G> issuer(block);
    for_each_tile(p, [&](const Work& work, bool) { issuer.multiply(work.end - work.begin); });
    issuer.finish();
  }

  template <class Hooks>
  static MATMUX_DEVICE void store(const Params& p, const Block<G>& block, const Hooks& hooks, u32 warp) {
    using Output = Choose<kStore == Store::rows, RowStore<G, Epilogue<Known>, Hooks>,
                          StagedStore<G, Epilogue<Known>, Hooks>>;
    Sums<G> sums(block, warp);
    block.operands().pass_gate(p.overlap);
    const Epilogue<Known> epilogue(p.epilogue);
    Output output(p, block, sums, epilogue, hooks);
    for_each_tile(p, [&](const Work& work, bool) { output.write(work); });
    output.finish();
  }
};

}  // namespace matmux::sm100
